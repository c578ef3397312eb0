// Inclusive scans along one axis of a tile: element i of the result combines elements 0 to i.
//
// The layout's digits along the axis, from the shortest step up, fall into levels: slots, lanes of
// a wave, or other threads. Each level hands the totals of its groups to the next, gets back what
// comes before each group, and works out what comes before each member. Only a level of other
// threads uses LDS.
#pragma once

#include "tile/zipped.h"

namespace rocke::tile {

// `combine` need not be commutative: its first argument is what the scan met earlier. With
// `reverse` the scan starts at the last element. The result has the same layout. Every thread of
// the team must take part.
Zipped scan(const Team& team, const Zipped& tiles, int axis, bool reverse,
            const CombineParts& combine);

// A layout with as many threads along each axis as `like`, in which a scan exchanges less: a wave
// holds one stretch of a row, and a thread holds runs of `run` elements or more if it has so many.
Layout layout_for_scan(const Layout& like, int axis, int run, int wave_size);

}  // namespace rocke::tile
