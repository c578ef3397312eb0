// Narrow floats as wider ones, in fewer instructions than a conversion that has to round.
#pragma once

#include "tile/tile.h"

namespace rocke::tile {

// The elements of `dtype` that the i32 words hold, as f32.
Value floats_in(Value words, DType dtype);

// `layout` holds the same elements in the same threads. Its order of slots costs nothing.
Tile widened_bytes(const Tile& narrow, const Layout& layout, DType to);

}  // namespace rocke::tile
