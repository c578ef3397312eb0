// Tiles in global memory. Elements outside the tensor read as zero and are not written.
#pragma once

#include <functional>

#include "tile/memory_form.h"
#include "tile/shared.h"

namespace rocke::tile {

// Where one access goes.
struct Place {
  Value memory;  // a buffer descriptor or a pointer
  Value offset;  // in bytes; for a descriptor, past its end if the element is outside
  Value inside;  // for a pointer
};

// One tile of a tensor. A loader is anything that gives windows: strided, gathered, paged.
struct Window {
  DType dtype;
  Shape shape;
  MemoryForm form;
  // The place of element thread + slot. The two stay apart so that accesses share registers.
  std::function<Place(const Point& thread, Coord slot)> locate;
  // For TMA: the tensor map, and the tile's coordinates in it, innermost first.
  Value map;
  std::array<Value, 4> map_origin;
  // For an im2col map: the origin is the first window's corner, and this i32x2 the tap within each.
  Value map_tap = {};
  // If its panels in LDS are not side by side in the tensor: the first channel and the tap of each.
  std::vector<std::array<Value, 2>> map_panels = {};
};

Tile load(const Team& team, const Window& from, const Layout& layout);
void store(const Team& team, const Window& to, const Tile& tile);

// One element a thread at a time, in a loop. Slow, but a few instructions serve any alignment.
void copy_elements(const Team& team, const Window& from, const SharedTile& to);
void copy_elements(const Team& team, const SharedTile& from, const Window& to);

}  // namespace rocke::tile
