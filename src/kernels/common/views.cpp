#include "kernels/common/views.h"

#include "kernels/common/broadcast.h"

namespace rocke {

TensorArg narrowed(TensorArg tensor, int axis, int64_t first, int64_t count, int64_t step) {
  axis = tensor.from_start(axis);
  tensor.address += first * tensor.strides[axis] * bytes(tensor.dtype);
  tensor.shape[axis] = count;
  tensor.strides[axis] *= step;
  return tensor;
}

TensorArg permuted(const TensorArg& tensor, const std::vector<int>& order) {
  TensorArg view{tensor.address, tensor.dtype};
  for (const int axis : order) {
    view.shape.push_back(tensor.size(axis));
    view.strides.push_back(tensor.stride(axis));
  }
  return view;
}

TensorArg with_axis_last(const TensorArg& tensor, int axis) {
  TensorArg view = without_axis(tensor, axis);
  view.shape.push_back(tensor.size(axis));
  view.strides.push_back(tensor.stride(axis));
  return view;
}

TensorArg with_axis(TensorArg tensor, int axis) {
  if (axis < 0) axis += tensor.rank() + 1;
  tensor.shape.insert(tensor.shape.begin() + axis, 1);
  tensor.strides.insert(tensor.strides.begin() + axis, 0);
  return tensor;
}

TensorArg without_axis(TensorArg tensor, int axis) {
  axis = tensor.from_start(axis);
  tensor.shape.erase(tensor.shape.begin() + axis);
  tensor.strides.erase(tensor.strides.begin() + axis);
  return tensor;
}

TensorArg split_axis(TensorArg tensor, int axis, int64_t inner) {
  axis = tensor.from_start(axis);
  tensor = with_axis(tensor, axis);
  tensor.shape[axis] = tensor.shape[axis + 1] / inner;
  tensor.shape[axis + 1] = inner;
  tensor.strides[axis] = tensor.strides[axis + 1] * inner;
  return tensor;
}

TensorArg stretched(const TensorArg& tensor, const Extents& shape) {
  return {tensor.address, tensor.dtype, shape, broadcast_strides(tensor, shape)};
}

TensorArg as_bits(TensorArg tensor) {
  tensor.dtype = bits_type(tensor.dtype);
  return tensor;
}

bool is_dense(const TensorArg& tensor) {
  const TensorArg dense = TensorArg::dense(tensor.dtype, tensor.shape);
  return broadcast_strides(tensor, tensor.shape) == broadcast_strides(dense, tensor.shape);
}

}  // namespace rocke
