// From a call to a problem. What is wrong is refused here, by name.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/common/views.h"

namespace rocke::attention {

enum class Kind : uint8_t { Forward, Paged, Backward, Append };

// [batch, token, head, last], as tensors lie in memory, with the axes that their roles have.
inline TensorArg by_heads(const TensorArg& tensor) { return permuted(tensor, {0, 2, 1, 3}); }

// States the call's outputs too.
Problem read_call(Call& call, Kind kind);

}  // namespace rocke::attention
