// Moves values between threads: through the lanes of a wave where it can, else through LDS.
// Every thread of the team must take part.
#pragma once

#include <array>

#include "tile/tile.h"

namespace rocke::tile {

// The value of the lane whose index differs by `mask`. It may be of any data type.
Value exchange(Value value, int mask);

// This lane's value and that lane's, in an order that may differ between the two. `bit` is one bit.
std::array<Value, 2> both_lanes(Value value, int bit);

// The same elements in another layout. A tile of one row or column is repeated to fill it.
Tile relayout(const Team& team, const Tile& tile, const Layout& to);
// Whether the LDS that is free now would do for that.
bool has_room_to_relayout(const Team& team, const Tile& tile, const Layout& to);

}  // namespace rocke::tile
