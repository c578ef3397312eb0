#include "tile/memory_form.h"

#include <algorithm>
#include <cstdlib>

#include "support/numbers.h"
#include "tile/shared_layout.h"

namespace rocke::tile {
namespace {

int inner_axis(const MatrixArgument& matrix) {
  const auto& strides = matrix.strides;
  if (strides[0] == 1 || strides[1] == 1) return strides[1] == 1 ? 1 : 0;
  return std::abs(strides[1]) <= std::abs(strides[0]) ? 1 : 0;
}

// The largest power of two, up to a chunk, that divides the address of every row.
int64_t row_alignment(const MatrixArgument& matrix, int inner) {
  const int64_t steps =
      matrix.strides[1 - inner] | matrix.batch_strides[0] | matrix.batch_strides[1];
  const uint64_t all =
      matrix.address | static_cast<uint64_t>(steps) * bytes(matrix.dtype) | kChunkBytes;
  return static_cast<int64_t>(all & -all);
}

}  // namespace

MatrixArgument MatrixArgument::transposed() const {
  return {address, dtype, {shape[1], shape[0]}, {strides[1], strides[0]}, batch_strides};
}

MatrixArgument MatrixArgument::tidied(int inner) const {
  MatrixArgument tidy = *this;
  if (shape[0] > 1 && shape[1] > 1) return tidy;
  // A vector is one row if it is contiguous, and rows of one element if not.
  if (shape[0] > 1 || shape[1] > 1) {
    const int along = shape[0] > 1 ? 0 : 1;
    inner = strides[along] == 1 ? along : 1 - along;
  }
  tidy.strides[inner] = 1;
  if (shape[1 - inner] <= 1)
    tidy.strides[1 - inner] = round_up<int64_t>(std::max<int64_t>(shape[inner], 1), kChunkBytes);
  return tidy;
}

MemoryForm MatrixArgument::form() const {
  const int inner = inner_axis(*this);
  if (strides[inner] != 1) return {inner, 1, true};
  const int64_t sizes = row_alignment(*this, inner) / bytes(dtype) | shape[inner];
  const int64_t pitch = strides[1 - inner];
  return {inner, static_cast<int>(sizes & -sizes),
          pitch < shape[inner] || pitch >= kNearStrideBytes / bytes(dtype)};
}

bool MatrixArgument::fits_tma() const {
  const int inner = inner_axis(*this);
  const int64_t limit = (int64_t{1} << 40) / bytes(dtype);
  const auto in_range = [&](int64_t stride) { return stride >= 0 && stride < limit; };
  return strides[inner] == 1 && row_alignment(*this, inner) == kChunkBytes && shape[0] > 0 &&
         shape[1] > 0 && strides[1 - inner] >= shape[inner] && in_range(strides[1 - inner]) &&
         std::ranges::all_of(batch_strides, in_range);
}

}  // namespace rocke::tile
