// One row or column of a tile, for all threads that hold a part of any other.
#pragma once

#include <optional>

#include "tile/tile.h"

namespace rocke::tile {

// The elements at `index` along `axis`, in the layout's collapsed(axis), as a reduction's are. They
// go from lane to lane, so there is no answer if that axis spans several waves.
std::optional<Tile> line_at(const Team& team, const Tile& tile, int axis, int index);

}  // namespace rocke::tile
