// What the two ops of the gated delta rule share. For each token, with S as [keys, values]:
//
//   S = exp(g) S;   S += k beta (v - S' k)';   out = scale S' q
//
// g is one number, or one for each row of S.
#pragma once

#include "kernels/operation.h"
#include "tile/tile.h"

namespace rocke::delta {

// `more`, after q, k, v, g and beta.
std::vector<Port> ports_with(const std::vector<Port>& more);
// Checks those five, which have `leading` before their axis of heads.
void check_tokens(const Call& call, const std::vector<std::string_view>& leading);
// Whether g has an axis of keys.
inline bool gates_channels(const Call& call) { return call["g"].rank() == call["v"].rank(); }
// [count, heads of v, keys, values]
Extents state_shape(const Call& call, int64_t count);
double scale_of(const Call& call);
double flops_of(const Call& call);

// Each thread adds its own x y to the sum of their row. All three are f32.
void add_products(tile::Tile& sums, const tile::Tile& x, const tile::Tile& y);

// What `normalize` multiplies q and k by: 1 / sqrt(squares + 1e-6), where `squares` has the sums of
// squares of rows of `count` elements of `dtype`. A thread whose sums overflowed adds them up again
// by itself, from `column`: one element of each of its rows, as f32.
tile::Tile inverse_lengths(const tile::Tile& squares, DType dtype, ir::Value count,
                           const std::function<tile::Tile(ir::Value index)>& column);

}  // namespace rocke::delta
