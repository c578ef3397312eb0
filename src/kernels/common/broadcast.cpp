#include "kernels/common/broadcast.h"

namespace rocke {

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
