// Slow paths beside a tile that fills the registers, and the tests that guard them.
#pragma once

#include <optional>

#include "tile/tile.h"

namespace rocke {

// The condition for such a path, which whole waves take. If lanes parted ways, the direct code
// generator would hold the tile twice, and ptxas would give up its uniform registers.
ir::Value in_any_lane(const tile::Team& team, ir::Value condition);

// The value of an element by its place in the tile. It is not used unless it is `wanted`.
using Recompute = std::function<ir::Value(const tile::Point& at, ir::Value wanted)>;

// `x`, which is f32, with each infinity and NaN recomputed. The code for that is built once, and
// the test costs half an instruction for each element.
tile::Tile replace_non_finite(const tile::Team& team, const tile::Tile& x,
                              const Recompute& compute);

struct Factor {
  tile::Tile values;  // f32 or f64: one number, a row, a column, or one for each element
  bool divides = false;
  bool number = false;  // in every call, and not because a tile or the problem is small
};

// One number for all of `like`.
Factor uniform_factor(const tile::Tile& like, ir::Value value, bool divides = false);

// Multiplies so that only the result has to be within float32's range. Ordinarily the factors are
// multiplied with each other, and then with the tile. A test of their exponents says whether that
// is safe. A thread for which it is not multiplies in float64.
//
// `x` is f32. Its least elements may have lost bits to underflow, which a large factor would bring
// to light: where the factors come to over 2^`most_exponent`, those elements become NaN.
//
// If `invariant`, an element's bits depend on its own factors alone: not on the layout, and not on
// the path that its neighbours take.
tile::Tile multiplied(const tile::Team& team, const tile::Tile& x, std::vector<Factor> factors,
                      std::optional<int> most_exponent = {}, bool invariant = false);

}  // namespace rocke
