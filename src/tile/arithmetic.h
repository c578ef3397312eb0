// Operators on tiles, element by element. As for map, `b` may be one row or one column.
#pragma once

#include "tile/tile.h"

namespace rocke::tile {

inline Tile operator+(const Tile& a, const Tile& b) { return map(a, b, std::plus()); }
inline Tile operator-(const Tile& a, const Tile& b) { return map(a, b, std::minus()); }
inline Tile operator*(const Tile& a, const Tile& b) { return map(a, b, std::multiplies()); }

// a b + c, rounded once. Either of a and b may be one row or one column.
inline Tile multiply_add(const Tile& a, const Tile& b, const Tile& c) {
  const Tile x = a.rearranged(c.layout(), c.width()), y = b.rearranged(c.layout(), c.width());
  size_t chunk = 0;
  return map(x, y, [&](Value left, Value right) { return fma(left, right, c.chunks()[chunk++]); });
}

// For map and reduce. A NaN need not win.
inline Value maximum(Value a, Value b) { return max(a, b); }

}  // namespace rocke::tile
