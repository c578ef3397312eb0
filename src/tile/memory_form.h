// What a kernel may assume about a matrix in global memory.
#pragma once

#include <compare>
#include <cstdint>

#include "support/dtype.h"

namespace rocke::tile {

// No tile has more rows in memory than this.
inline constexpr int kMaxTileExtent = 512;
// Rows closer than this keep a tile's byte offsets within 31 bits.
inline constexpr int64_t kNearStrideBytes = (int64_t{1} << 31) / kMaxTileExtent;
// Leaves room for coordinates of tiles that are fetched ahead, past a matrix's end.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 16);

struct MemoryForm {
  // The axis along which neighbouring threads read.
  int inner = 1;
  // Elements that one access may move. Above 1, the stride along `inner` is 1, and the address, the
  // other strides and the extent along `inner` are multiples of it.
  int width = 1;
  // Offsets need 64 bits, and any strides are allowed. Otherwise the stride along `inner` is 1, and
  // rows are in order, apart and closer than kNearStrideBytes.
  bool far = false;

  auto operator<=>(const MemoryForm&) const = default;
};

inline constexpr MemoryForm kAnyStrides{1, 1, true};

}  // namespace rocke::tile
