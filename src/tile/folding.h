// A small tile in the layout of a larger one. Row r of the larger is row r % rows of the small one,
// and likewise for columns, so an atom of 16 rows multiplies one row with no traffic between lanes.
#pragma once

#include "tile/tile.h"

namespace rocke::tile {

// The digits that reach past `shape` make copies instead. An extent that shrinks is a power of two.
// Law: a thread holds the remainders of the elements that it held.
Layout folded(const Layout& layout, Shape shape);
// For a tile whose elements repeat in that way.
Tile folded(const Tile& tile, Shape shape);
// Its inverse: `tile` has the layout folded(layout, tile.shape()).
Tile unfolded(const Tile& tile, const Layout& layout);

}  // namespace rocke::tile
