// Reductions as a part of another op's plan.
#pragma once

#include "kernels/operation.h"

namespace rocke {

// `to` becomes the sum of `from` over its first axis.
void add_sum_of_parts(Planner& planner, const TensorArg& from, const TensorArg& to);

}  // namespace rocke
