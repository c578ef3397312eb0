// Atomic updates of every element type, in global memory or LDS, from the IR's few atomic ops.
#pragma once

#include <optional>

#include "tile/tile.h"

namespace rocke::tile {

enum class Update : uint8_t { Add, Min, Max, And, Or, Xor, Exchange, CompareAndSwap };

struct Updated {
  Value old;
  std::vector<Value> issued;  // the results of the atomic ops that come first on each path
};

// `value` is one element, or for Add, an aligned pair of 16-bit floats. An element of under 4 bytes
// is swapped in with the rest of its aligned word, which is written back as it was found.
//
// Min and Max order floats by sign and magnitude, so -0 is below +0. A NaN `value` changes nothing.
// Exchange and CompareAndSwap work on bits.
Updated update_atomically(Update update, Value pointer, Value value, bool is_unsigned,
                          Value expected = {});

// The layout in which atomics of `width` elements along `inner` reach the fewest sectors of memory,
// of those that `tile` can move to cheaply. It is the tile's own if none is better.
Layout layout_for_atomics(const Team& team, const Tile& tile, int inner, int width, bool may_sync);

bool has_copies(const Layout& layout);
// Whether this thread is the first of those that hold the same elements.
Value holds_first_copy(const Team& team, const Layout& layout);
// Gives every copy of an element the value of the first. The whole team must take part.
Tile from_first_copies(const Team& team, const Tile& tile);

}  // namespace rocke::tile
