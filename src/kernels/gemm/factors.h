// Multiplies a tile by several factors, so that only the result has to be within float32's range.
//
// Ordinarily the factors are multiplied with each other, and then with the tile. A test of their
// exponents says whether that is safe. A thread for which it is not multiplies in float64.
#pragma once

#include <optional>

#include "tile/tile.h"

namespace rocke {

struct Factor {
  tile::Tile values;  // f32 or f64: one number, a row, a column, or one for each element
  bool divides = false;
};

// One number for all of `like`.
Factor uniform_factor(const tile::Tile& like, ir::Value value, bool divides = false);

// `x` is f32. Its least elements may have lost bits to underflow, which a large factor would bring
// to light: where the factors come to over 2^`most_exponent`, those elements become NaN.
tile::Tile multiplied(const tile::Team& team, const tile::Tile& x, std::vector<Factor> factors,
                      std::optional<int> most_exponent = {});

}  // namespace rocke
