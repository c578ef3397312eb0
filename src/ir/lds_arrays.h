// Finds the LDS array that each access means. This has to come before the passes, which give one
// value to all pointers with the same address.
#pragma once

#include <span>

#include "ir/kernel.h"

namespace rocke::ir {

// Sets Op::array of each access whose pointer can come from one array alone. `bases` has the
// pointer to each of kernel.arrays. The kernel is verified.
void mark_lds_arrays(KernelDef& kernel, std::span<const ValueId> bases);

}  // namespace rocke::ir
