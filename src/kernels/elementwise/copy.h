// Copies between views, as a part of another op's plan.
#pragma once

#include "kernels/operation.h"

namespace rocke {

// `from` broadcasts to the shape of `to`, and is converted to its type.
void add_copy(Planner& planner, const TensorArg& from, const TensorArg& to);
// `tensor` if it is dense and starts on 16 bytes, and otherwise such a copy in the workspace.
TensorArg densified(Planner& planner, const TensorArg& tensor);
// Sets every element to zero, at any strides.
void add_clear(Planner& planner, const TensorArg& to);

}  // namespace rocke
