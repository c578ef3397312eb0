// The order in which workgroups take the tiles of a matrix, chosen so that they share L2.
#pragma once

#include "tile/team.h"

namespace rocke::tile {

struct TileOrder {
  // Tiles are taken down a band of this many rows before moving right, so those in flight at once
  // form a block and not one long row.
  int band = 1;
  // Hardware deals workgroups round-robin to this many dies, each with its own L2. That is undone,
  // so a die gets runs of `chunk` neighbouring tiles.
  int dies = 1;
  int chunk = 64;

  auto operator<=>(const TileOrder&) const = default;
};

// A permutation of [0, total).
Value undo_round_robin(Value index, Value total, const TileOrder& order);

// The row and column of tile `index` among counts[0] x counts[1].
Point tile_at(Value index, const Point& counts, const TileOrder& order);

// a / b and a % b, with one division.
std::array<Value, 2> divide(Value a, Value b);

}  // namespace rocke::tile
