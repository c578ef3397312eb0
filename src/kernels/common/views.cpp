#include "kernels/common/views.h"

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

std::optional<TensorArg> merged_axes(TensorArg tensor, int first, int count) {
  std::vector<JointAxis> axes;
  for (; count > 0; --count, tensor = without_axis(tensor, first))
    axes.push_back({tensor.size(first), {tensor.stride(first)}});
  axes = folded(std::move(axes));
  if (axes.size() > 1) return std::nullopt;
  tensor = with_axis(tensor, first);
  if (axes.empty()) return tensor;
  tensor.shape[first] = axes[0].size;
  tensor.strides[first] = axes[0].strides[0];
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
  return tensor.address % 16 == 0 &&
         broadcast_strides(tensor, tensor.shape) == broadcast_strides(dense, tensor.shape);
}

std::optional<Extents> broadcast_shapes(std::span<const int64_t> a, std::span<const int64_t> b) {
  if (a.size() < b.size()) std::swap(a, b);
  Extents both(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& extent = both[a.size() - b.size() + i];
    if (extent == 1)
      extent = b[i];
    else if (b[i] != 1 && b[i] != extent)
      return std::nullopt;
  }
  return both;
}

Extents broadcast_strides(const TensorArg& tensor, std::span<const int64_t> shape) {
  Extents strides(shape.size());
  const size_t added = shape.size() - tensor.shape.size();
  for (size_t i = 0; i < tensor.shape.size(); ++i)
    strides[added + i] = tensor.shape[i] == 1 ? 0 : tensor.strides[i];
  return strides;
}

std::vector<JointAxis> folded(std::vector<JointAxis> axes) {
  std::vector<JointAxis> kept;
  for (JointAxis& axis : axes) {
    if (axis.size == 1) continue;
    bool continues = !kept.empty();
    for (size_t i = 0; continues && i < axis.strides.size(); ++i)
      continues = kept.back().strides[i] == axis.strides[i] * axis.size;
    if (continues)
      kept.back() = {kept.back().size * axis.size, std::move(axis.strides)};
    else
      kept.push_back(std::move(axis));
  }
  return kept;
}

}  // namespace rocke
