// Operators on tiles, element by element. As for map, `b` may be one row or one column.
#pragma once

#include "tile/tile.h"

namespace rocke::tile {

inline Tile operator+(const Tile& a, const Tile& b) { return map(a, b, std::plus()); }
inline Tile operator-(const Tile& a, const Tile& b) { return map(a, b, std::minus()); }
inline Tile operator*(const Tile& a, const Tile& b) { return map(a, b, std::multiplies()); }

// For map and reduce. A NaN need not win.
inline Value maximum(Value a, Value b) { return max(a, b); }

}  // namespace rocke::tile
