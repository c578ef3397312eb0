// NumPy's broadcasting, and the folding of many axes into few.
#pragma once

#include <span>
#include <vector>

#include "kernels/call.h"

namespace rocke {

// The shape that both stretch to, if there is one.
std::optional<Extents> broadcast_shapes(std::span<const int64_t> a, std::span<const int64_t> b);

// The strides of `tensor` stretched to `shape`: zero along each axis that repeats.
Extents broadcast_strides(const TensorArg& tensor, std::span<const int64_t> shape);

// An axis that several tensors step along together.
struct JointAxis {
  int64_t size = 1;
  Extents strides;  // one for each tensor
};

// Drops axes of one element, and joins neighbours that every tensor steps through as one.
std::vector<JointAxis> folded(std::vector<JointAxis> axes);

}  // namespace rocke
