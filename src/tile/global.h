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

// Past the end of any descriptor, also after a tile's own offsets are added.
inline constexpr int64_t kNowhere = int64_t{1} << 31;

// Where the condition fails, the place is outside its tensor.
Place only_where(Place place, Value condition);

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

// For data that caches need not keep. The window has pointers, not a descriptor.
Tile load_once(const Team& team, const Window& from, const Layout& layout);
// Stores the elements for which `mask` holds, if there is one. It is of i1, is held by the same
// threads, and may be one row or column. With `once`, as load_once.
void store_where(const Team& team, const Window& to, const Tile& tile,
                 const std::optional<Tile>& mask, bool once = false);

// One element a thread at a time, in a loop. Slow, but a few instructions serve any alignment.
void copy_elements(const Team& team, const Window& from, const SharedTile& to);
void copy_elements(const Team& team, const SharedTile& from, const Window& to);

}  // namespace rocke::tile
