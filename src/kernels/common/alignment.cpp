#include "kernels/common/alignment.h"

#include <algorithm>
#include <numeric>

#include "support/numbers.h"
#include "tile/shared_layout.h"

namespace rocke {

using tile::kChunkBytes;

int line_alignment(const TensorArg& tensor, int inner) {
  uint64_t all = tensor.address | kChunkBytes;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    if (axis != tensor.from_start(inner) && tensor.size(axis) > 1)
      all |= static_cast<uint64_t>(tensor.stride(axis)) * bytes(tensor.dtype);
  return static_cast<int>(all & -all);
}

int run_width(const TensorArg& tensor, int most) {
  if (tensor.stride(-1) != 1) return 1;
  if (const int aligned = line_alignment(tensor, -1); aligned < kChunkBytes)
    most = std::min(most, std::max(aligned / bytes(tensor.dtype), 1));
  return static_cast<int>(std::gcd<int64_t>(most, tensor.size(-1)));
}

tile::MemoryForm form_of(const TensorArg& tensor, int outer, int inner) {
  const int side = tensor.from_start(inner) < tensor.from_start(outer) ? 0 : 1;
  if (tensor.stride(inner) != 1 && tensor.size(inner) > 1) return {side, 1, true};
  const int size = bytes(tensor.dtype);
  const int64_t sizes = std::max(line_alignment(tensor, inner) / size, 1) | tensor.size(inner);
  // A kernel bounds a tile by its rows' pitch, so here the stride of a single row does count.
  const int64_t pitch = tensor.stride(outer);
  return {side, static_cast<int>(sizes & -sizes),
          pitch < tensor.size(inner) || pitch >= tile::kNearStrideBytes / size};
}

TensorArg with_pitch(TensorArg tensor, int outer, int inner) {
  if (tensor.size(outer) <= 1)
    tensor.strides[tensor.from_start(outer)] =
        round_up<int64_t>(std::max<int64_t>(tensor.size(inner), 1), kChunkBytes);
  return tensor;
}

bool fits_tma(const TensorArg& tensor, int inner, bool broadcasts) {
  const int64_t limit = (int64_t{1} << 40) / bytes(tensor.dtype);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t stride = tensor.stride(axis);
    const bool steps = axis == tensor.from_start(inner)
                           ? stride == 1
                           : stride >= (broadcasts ? 0 : 1) && stride < limit;
    if (tensor.size(axis) > 1 && !steps) return false;
  }
  return tensor.elements() > 0 && line_alignment(tensor, inner) == kChunkBytes;
}

}  // namespace rocke
