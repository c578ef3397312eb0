// Other views of a tensor's memory, NumPy's broadcasting, and the folding of many axes into few. A
// negative axis counts from the end.
#pragma once

#include <span>
#include <vector>

#include "kernels/call.h"

namespace rocke {

// `count` elements of an axis, `step` apart.
TensorArg narrowed(TensorArg tensor, int axis, int64_t first, int64_t count, int64_t step = 1);
// Axis i of the result is axis order[i].
TensorArg permuted(const TensorArg& tensor, const std::vector<int>& order);
TensorArg with_axis_last(const TensorArg& tensor, int axis);
// With a new axis of one element, which becomes `axis`.
TensorArg with_axis(TensorArg tensor, int axis);
TensorArg without_axis(TensorArg tensor, int axis);
// An axis as two, of which the second has `inner` elements.
TensorArg split_axis(TensorArg tensor, int axis, int64_t inner);
// `count` axes from `first` as one, if their strides allow that. One of one element has stride 0.
std::optional<TensorArg> merged_axes(TensorArg tensor, int first, int count);
TensorArg stretched(const TensorArg& tensor, const Extents& shape);
// With integers of the same size for its elements.
TensorArg as_bits(TensorArg tensor);
// Whether it is row-major with no gaps, and starts on 16 bytes.
bool is_dense(const TensorArg& tensor);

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
