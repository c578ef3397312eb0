// Weights in the order that the kernels read, from any other.
#pragma once

#include "kernels/operation.h"

namespace rocke {

const Family& conv_weights_family();

// As densified, for a w of [groups, filters, taps..., channels]. It is quicker where the taps are
// innermost in memory, which is PyTorch's default.
TensorArg dense_weights(Planner& planner, const TensorArg& w);

}  // namespace rocke
