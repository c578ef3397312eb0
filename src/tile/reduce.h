// Reductions along one axis of a tile. The result has the layout's collapsed(axis), so every thread
// that held part of a row holds the row's result, and it combines with the tile as it is.
#pragma once

#include "tile/zipped.h"

namespace rocke::tile {

// Associative and commutative. The order of combining depends on the layout alone.
using Combine = std::function<Value(Value, Value)>;

// Every thread of the team must take part. It uses LDS only if a row spans several waves.
Tile reduce(const Team& team, const Tile& tile, int axis, const Combine& combine);
Zipped reduce(const Team& team, const Zipped& tiles, int axis, const CombineParts& combine);

// The same in another order, for a maximum or minimum. AMD has one instruction for two of those in
// a row, which also need not make its operands' NaNs quiet first.
Tile reduce_in_threes(const Team& team, const Tile& tile, int axis, const Combine& combine);

// The two halves of reduce, for a loop that exchanges only once, at its end. Between them the
// threads of a row hold different partial results. `source` is the layout that was reduced.
Tile reduce_slots(const Tile& tile, int axis, const Combine& combine);
Tile reduce_threads(const Team& team, Tile partial, const Layout& source, int axis,
                    const Combine& combine);
Zipped reduce_threads(const Team& team, Zipped partial, const Layout& source, int axis,
                      const CombineParts& combine);

// One scalar from each thread. The first combines those of each `lanes` neighbours in a wave, and
// the second those of a team whose waves are a power of two. All that take part get the result.
Value reduce_lanes(Value own, int lanes, const Combine& combine);
Value reduce_team(const Team& team, Value own, const Combine& combine);

// Whether `test` holds for any of this thread's elements.
Value any_slot(const Tile& tile, const std::function<Value(Value)>& test);
// Whether a condition holds in any lane of the wave, or in any thread of the team. All of those
// must take part, and all get the same answer, so a branch on it may hold their exchanges.
Value any_lane(Value condition);
Value any_thread(const Team& team, Value condition);

}  // namespace rocke::tile
