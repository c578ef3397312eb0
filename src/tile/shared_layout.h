// Where a tile's elements are in LDS, and how to avoid bank conflicts there.
#pragma once

#include <array>
#include <vector>

#include "ir/op_table.h"
#include "tile/layout.h"

namespace rocke::tile {

// The widest LDS or global access of one lane, and the unit that swizzles move.
inline constexpr int kChunkBytes = 16;

// A row runs along `inner`. A wide tile may be cut into panels, stored one after another:
//
//   offset = panel * panel_bytes() + row * pitch() + (byte within the row ^ swizzle(row))
struct SharedLayout {
  Shape shape;
  int inner = 1;
  DType dtype = DType::F16;
  int row_bytes = 0;  // of one panel
  int pad_bytes = 0;  // after each row
  // swizzle(row) is the exclusive or of flips[i] over the bits i that are set in row.
  std::array<int, 6> flips{};

  static SharedLayout plain(Shape shape, int inner, DType dtype, int pad_elements = 0);
  // Panels in the pattern that TMA writes and wgmma reads. It starts on 1024 bytes. Rows of 64, 32
  // and 16 bytes move more slowly, and wgmma does not read the last.
  static SharedLayout for_tma(Shape shape, int inner, DType dtype, int row_bytes = 128);

  int rows() const { return shape[1 - inner]; }
  int pitch() const { return row_bytes + pad_bytes; }
  int panel_bytes() const { return rows() * pitch(); }
  int panels() const { return shape[inner] * bytes(dtype) / row_bytes; }
  int size_bytes() const { return panels() * panel_bytes(); }
  int swizzle(int row) const;
  int offset(Coord at) const;
};

enum class Direction : uint8_t { Load, Store };

// The instructions that move a register tile to or from LDS.
struct SharedAccess {
  ir::Opcode op;
  Direction direction;
  int width;         // elements a lane moves with one instruction
  Layout data;       // the tile, with those elements in consecutive slots
  Layout addresses;  // where each lane points; not `data` if the op exchanges between lanes
};

SharedAccess plan_access(const Target& target, const Layout& layout, int inner, DType dtype,
                         Direction direction);

// Cycles that the banks take for the first wave's instructions, over those with no conflict.
double bank_conflicts(const Target& target, const SharedLayout& layout, const SharedAccess& access);

// `layout` with a swizzle that leaves these accesses as few conflicts as a greedy search finds.
SharedLayout swizzled_for(const Target& target, SharedLayout layout,
                          const std::vector<SharedAccess>& accesses);

}  // namespace rocke::tile
