// 8-bit floats as 16-bit ones, in fewer instructions than a conversion that has to round.
#pragma once

#include "tile/tile.h"

namespace rocke::tile {

// `layout` holds the same elements in the same threads. Its order of slots costs nothing.
Tile widened_bytes(const Tile& narrow, const Layout& layout, DType to);

}  // namespace rocke::tile
