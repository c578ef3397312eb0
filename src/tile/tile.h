// A tile in registers: SSA values, and a layout that says which elements they are.
#pragma once

#include <functional>
#include <vector>

#include "tile/team.h"

namespace rocke::tile {

class Tile {
 public:
  Tile() = default;
  // `chunks` are values of one type that hold the slots in order.
  Tile(Layout layout, std::vector<Value> chunks);
  // Every element is `value`, in chunks of `width` slots.
  static Tile filled(const Layout& layout, Value value, int width);

  const Layout& layout() const { return layout_; }
  const Shape& shape() const { return layout_.shape(); }
  DType dtype() const { return chunks_.at(0).type().element; }
  int width() const { return chunks_.at(0).type().count; }
  const std::vector<Value>& chunks() const { return chunks_; }
  // Lets a loop or branch assign this tile. It must keep its layout and width.
  Carried carried() { return {&chunks_}; }

  // Slots [first, first + count) as one value.
  Value slots(int first, int count) const;

  // This thread's elements in another order or grouping, with no traffic between threads. Element
  // c of the result is element origin + c of this; an axis one element wide is repeated.
  Tile rearranged(const Layout& to, int width, Coord origin = {}) const;
  Tile slice(Coord origin, Shape shape) const;
  Tile transposed() const { return {layout_.transposed(), chunks_}; }

 private:
  Value gather(const std::vector<int>& slots) const;

  Layout layout_;
  std::vector<Value> chunks_;
};

Carried operator+(Carried a, const Carried& b);

// Applies `f` to each chunk.
Tile map(const Tile& tile, const std::function<Value(Value)>& f);
// `b` is held by the same threads as `a`, and may be one row or one column.
Tile map(const Tile& a, const Tile& b, const std::function<Value(Value, Value)>& f);
Tile convert(const Tile& tile, DType to);

// Each element's index along `axis`, as i32.
Tile indices(const Team& team, const Layout& layout, int axis);

// Pieces of one layout, listed row by row, as one tile. It undoes slice.
Tile joined(const std::vector<Tile>& pieces, Shape shape);

}  // namespace rocke::tile
