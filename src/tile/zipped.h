// Several tiles of one layout, taken as one tile whose elements have several parts: a value and its
// index, say, or the two coefficients of a recurrence.
#pragma once

#include <span>

#include "tile/tile.h"

namespace rocke::tile {

// A scalar from each tile.
using ElementParts = std::vector<Value>;
// It is associative, and gives the types that it takes.
using CombineParts = std::function<ElementParts(const ElementParts&, const ElementParts&)>;

struct Zipped {
  Layout layout;
  std::vector<ElementParts> slots;

  Tile part(size_t index) const;
};

// The tiles are held by the same threads. The result has the first one's layout.
Zipped zip(const std::vector<Tile>& tiles);
// The same threads' elements, with the slots counted by these digits.
Zipped reordered(const Zipped& tiles, const Digits& slots);
// If it needs LDS, all parts go together, so the barriers are those of one tile.
Zipped relayout(const Team& team, const Zipped& tiles, const Layout& to);

// Combines them in order by a balanced tree, which is shorter than a chain and rounds less.
ElementParts combine_all(std::span<const ElementParts> elements, const CombineParts& combine);
ElementParts select_parts(Value condition, const ElementParts& a, const ElementParts& b);
// Applies a move between lanes to each 32 bits of each part.
ElementParts map_words(const ElementParts& parts, const std::function<Value(Value)>& move);

}  // namespace rocke::tile
