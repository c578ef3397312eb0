// Which threads agree on each value. A barrier needs the whole workgroup to reach it, and a scalar
// register needs the whole wave to hold the same value.
#pragma once

#include <vector>

#include "ir/kernel.h"

namespace rocke {

enum class Varies : uint8_t { Never, ByWave, ByLane };

// By value. A read at a common address counts as common. The results of control flow vary at least
// as much as its condition or bounds; a value from inside a loop leaves only as such a result.
std::vector<Varies> find_variation(const ir::KernelDef& kernel);

// How much the condition or bounds of control flow vary.
Varies control_of(const ir::Op& op, const std::vector<Varies>& variation);

}  // namespace rocke
