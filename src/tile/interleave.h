// Renumbers the rows or columns of a layout, which leaves each thread's slots as they are.
#pragma once

#include "tile/layout.h"

namespace rocke::tile {

// Each run of `high` along `axis` is taken as blocks of `middle`, and those as pieces of `low`. The
// pieces of the blocks are then dealt in turn. With 1, 4 and 8, the order 01234567 becomes
// 04152637. Law: interleaved(interleaved(l, axis, low, middle, high), axis, low, low * high /
// middle, high) == l.
Layout interleaved(const Layout& layout, int axis, int low, int middle, int high);

}  // namespace rocke::tile
