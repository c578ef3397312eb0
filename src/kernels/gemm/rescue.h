// Slow paths beside a tile that fills the registers, and the tests that guard them.
#pragma once

#include "tile/tile.h"

namespace rocke {

// The condition for such a path, which whole waves take. If lanes parted ways, the direct code
// generator would hold the tile twice, and ptxas would give up its uniform registers.
ir::Value in_any_lane(const tile::Team& team, ir::Value condition);

// The value of an element by its place in the tile. It is not used unless it is `wanted`.
using Recompute = std::function<ir::Value(const tile::Point& at, ir::Value wanted)>;

// `x`, which is f32, with each infinity and NaN recomputed. The code for that is built once, and
// the test costs half an instruction for each element.
tile::Tile replace_non_finite(const tile::Team& team, const tile::Tile& x,
                              const Recompute& compute);

}  // namespace rocke
