// Other views of a tensor's memory. A negative axis counts from the end.
#pragma once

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
TensorArg stretched(const TensorArg& tensor, const Extents& shape);
// With integers of the same size for its elements.
TensorArg as_bits(TensorArg tensor);
// Whether it is row-major with no gaps.
bool is_dense(const TensorArg& tensor);

}  // namespace rocke
