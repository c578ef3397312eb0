#include "kernels/gemm/matrix.h"

#include "kernels/common/alignment.h"
#include "kernels/common/views.h"

namespace rocke {
namespace {

int inner_axis(const TensorArg& matrix) {
  const Extents& strides = matrix.strides;
  if (strides[0] == 1 || strides[1] == 1) return strides[1] == 1 ? 1 : 0;
  return std::abs(strides[1]) <= std::abs(strides[0]) ? 1 : 0;
}

}  // namespace

TensorArg transposed(const TensorArg& matrix) {
  return permuted(matrix, {1, 0, kOuterBatch, kInnerBatch});
}

void normalize_strides(TensorArg& matrix) {
  const Extents& shape = matrix.shape;
  if (shape[0] > 1 && shape[1] > 1) return;
  // A vector is one row if it is contiguous, and rows of one element if not.
  const int along = shape[0] > 1 ? 0 : 1;
  const int inner = shape[along] <= 1 || matrix.strides[along] == 1 ? along : 1 - along;
  matrix.strides[inner] = 1;
  matrix = with_pitch(std::move(matrix), 1 - inner, inner);
}

tile::MemoryForm matrix_form(const TensorArg& matrix) {
  const int inner = inner_axis(matrix);
  return form_of(matrix, 1 - inner, inner);
}

bool matrix_fits_tma(const TensorArg& matrix) {
  const int inner = inner_axis(matrix);
  // Only the batch axes may broadcast.
  return fits_tma(matrix, inner, true) && matrix.stride(1 - inner) >= matrix.size(inner);
}

tile::TensorView matrix_at(tile::TensorView matrices, const Batch& batch) {
  matrices.map_batch = batch;
  for (int axis = 0; matrices.rank() > 2; ++axis) {
    const ir::Value stride = matrices.strides[2];
    matrices = matrices.at(2, batch[axis]);
    // See MapForm::broadcasts.
    matrices.map_batch[axis] = select(equal(stride, 0), 0, batch[axis]);
  }
  return matrices;
}

}  // namespace rocke
