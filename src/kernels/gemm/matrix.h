// Every matrix of a GEMM is a tensor of [rows, columns, outer batch, inner batch]. Two batch axes
// cover most views without a copy, and a kernel for one matrix takes only the first two axes.
#pragma once

#include "kernels/signature.h"

namespace rocke {

inline constexpr int kOuterBatch = 2, kInnerBatch = 3, kBatchedRank = 4;

TensorArg transposed(const TensorArg& matrix);
// The stride of an axis of length 1 means nothing, and frameworks leave anything there. This gives
// such rows and columns the strides that allow the most.
void normalize_strides(TensorArg& matrix);

// These two take the axis whose elements are closest together for the inner one.
tile::MemoryForm matrix_form(const TensorArg& matrix);
bool matrix_fits_tma(const TensorArg& matrix);

// A place along the outer and the inner batch axis.
using Batch = std::array<ir::Value, 2>;

tile::TensorView matrix_at(tile::TensorView matrices, const Batch& batch);

}  // namespace rocke
