// A strided tensor in global memory, as a kernel sees it. Every family and the kernel language
// address their tensors through this one type:
//
//   const TensorView q = parameters.tensor("q");         // [batch, tokens, heads, dim]
//   const TensorView rows = q.at(0, batch).at(1, head);  // [tokens, dim]
//   const Tile tile = load(team, rows.window({first, zero}, {64, 128}), layout);
//   const Value one = q.load({batch, token, head});      // an index that is left out is zero
#pragma once

#include <vector>

#include "tile/global.h"

namespace rocke::tile {

// One for each axis, from the first. Each is an i32 that is not negative, or an i64.
using Index = std::vector<Value>;

struct TensorView {
  Value base;
  MemoryForm form;             // of the matrices in its last two axes
  std::vector<Value> extents;  // i32. Only those of a window's axes are needed.
  std::vector<Value> strides;  // i64, in elements
  Value map;                   // if TMA is to move it
  // Its place along the map's two outer axes, outermost first.
  std::array<Value, 2> map_batch;

  explicit operator bool() const { return static_cast<bool>(base); }
  int rank() const { return static_cast<int>(strides.size()); }
  DType dtype() const { return base.type().element; }

  // The bytes between neighbours along an axis, as an i64. It is a constant where the form says so.
  Value step(int axis) const;
  Value offset(const Index& index) const;  // in bytes
  Value pointer(const Index& index) const { return ir::advance(base, offset(index)); }
  // These two do not look at the extents.
  Value load(const Index& index) const;
  void store(const Index& index, Value value) const;

  // Without this axis, at one index along it.
  TensorView at(int axis, Value index) const;
  // With its last two axes exchanged.
  TensorView transposed() const;

  // One tile of a view of rank 2. `origin` is not negative, is the same in all threads, and is a
  // multiple of the form's width.
  Window window(const Point& origin, Shape shape) const;
};

}  // namespace rocke::tile
