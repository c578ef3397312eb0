// From a call to a problem. What is wrong is refused here, by name.
#pragma once

#include "kernels/attention/arguments.h"

namespace rocke::attention {

enum class Kind : uint8_t { Forward, Paged, Backward, Append };

// States the call's outputs too.
Problem read_call(Call& call, Kind kind);

}  // namespace rocke::attention
