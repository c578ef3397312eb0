// A tile whose elements are those of another: reshaped, sliced, transposed or repeated.
//
// Both tiles are numbered row by row, and one is a view of the other as in NumPy. For a 4x8 tile x:
//
//   x[:, 1::2]             origin 1, axes {4 by 8}, {4 by 2}
//   x.repeat(3, axis=0)    origin 0, axes {4 by 8}, {3 by 0}, {8 by 1}
//
// If each digit of a layout's threads is also a digit of the view's axes, the other tile has a
// layout in which the same threads hold the same elements, and nothing need move.
#pragma once

#include <optional>
#include <span>

#include "tile/tile.h"

namespace rocke::tile {

struct Strided {
  struct Axis {
    int size, stride;
  };
  std::vector<Axis> axes;  // outermost first
  int origin = 0;

  // The source's element that is the result's element `index`.
  int at(int index) const;
  Value at(Value index) const;
  bool is_identity() const;
  bool repeats() const;
};

// A layout of the source in which each thread holds all that it needs for `result`.
std::optional<Layout> source_layout(const Strided& view, const Layout& result, Shape source);
// A layout of the result in which each thread needs only what it holds in `source`.
std::optional<Layout> result_layout(const Strided& view, const Layout& source, Shape result);

// The result in the layout `to`, if each thread holds all that it needs.
std::optional<Tile> picked(const Tile& source, const Strided& view, const Layout& to);

// A tile that is the view `place` of a larger one.
struct Placed {
  Tile tile;
  Strided place;
};

// The larger tile that these parts fill. Each has the result_layout of its place in `whole`.
Tile assembled(std::span<const Placed> parts, const Layout& whole);

// A view of the tile that these parts fill, from any layouts to any, through LDS. Every thread of
// the team must take part.
Tile gathered(const Team& team, std::span<const Placed> parts, const Strided& view,
              const Layout& to);

}  // namespace rocke::tile
