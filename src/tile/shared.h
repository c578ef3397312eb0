// Tiles in LDS.
#pragma once

#include "tile/shared_layout.h"
#include "tile/tile.h"

namespace rocke::tile {

struct SharedTile {
  Value base;
  // Kept apart from `base` so that tiles of one buffer share their address registers.
  int offset = 0;
  SharedLayout layout;

  Value start() const { return ir::advance(base, offset); }
  Value address(const Point& at) const;
};

// SharedLayout::swizzle at run time.
Value swizzle(const SharedLayout& layout, Value row);

// The part of `from` that starts at `origin` and has the layout's shape.
Tile load(const Team& team, const SharedTile& from, const Layout& layout, Coord origin = {});
void store(const Team& team, const SharedTile& to, const Tile& tile, Coord origin = {});
// Where each run of `width` slots of this thread starts.
std::vector<Value> run_addresses(const Team& team, const SharedTile& tile, const Layout& layout,
                                 int width);

// The same elements with the axes exchanged.
SharedTile transposed(SharedTile tile);

}  // namespace rocke::tile
