// The lengths that `normalize` divides q and k by.
#pragma once

#include "tile/tile.h"

namespace rocke::delta {

// 1 / sqrt(squares + 1e-6), where `squares` has the sums of squares of rows of `count` elements of
// `dtype`. A thread whose sums overflowed adds them up again by itself, from `column`: one element
// of each of its rows, as f32.
tile::Tile inverse_lengths(const tile::Tile& squares, DType dtype, ir::Value count,
                           const std::function<tile::Tile(ir::Value index)>& column);

}  // namespace rocke::delta
