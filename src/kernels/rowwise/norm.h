// What the norms share with their backward passes. A kernel has the number eps.
#pragma once

#include "kernels/rowwise/rows.h"

namespace rocke {

// Checks x, weight, bias, residual, eps and offset, and gives x.
const TensorArg& check_norm_inputs(const Call& call);

// A third of a division's instructions, and still exact for a constant row.
tile::Tile mean_of(const tile::Tile& sum, const tile::Tile& count);

// Whether a row's squares overflowed or underflowed, from its variance plus eps. A norm does not
// change if the row is multiplied by a power of two and eps by its square, so the passes of such a
// row are made again on a row of about 1.
ir::Value is_variance_out_of_range(ir::Value total);
// That power, from a pass over the row's magnitudes.
tile::Tile rescaling_power(RowKernel& rows, const RowKernel::Piece& magnitudes);
// 1 / sqrt(variance + eps), for the variance of the row times `power`.
tile::Tile rescaled_factor(const RowKernel& rows, const tile::Tile& variance,
                           const tile::Tile& power);

}  // namespace rocke
