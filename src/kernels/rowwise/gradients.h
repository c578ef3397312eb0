// What the backward passes on the row skeleton share on the host.
#pragma once

#include "kernels/operation.h"

namespace rocke {

// Refuses a dout that does not hold floats of this shape.
void require_dout(const Call& call, const Extents& shape);
// States the output that is the gradient of `of`. Its type is the one that the option out_dtype
// asks for, else that of the given tensor, else that of `of`.
void state_gradient(Call& call, std::string_view name, const TensorArg& of);
// `to` becomes the sum of `from` over the axes along which `to` would be repeated to match it.
void add_sum_to(Planner& planner, const TensorArg& from, TensorArg to);

}  // namespace rocke
