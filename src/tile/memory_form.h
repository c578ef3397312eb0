// What a kernel may assume about a matrix in global memory.
#pragma once

#include <array>
#include <cstdint>
#include <span>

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

  bool operator==(const MemoryForm&) const = default;
};

inline constexpr MemoryForm kAnyStrides{1, 1, true};

// A matrix, or a batch of them, as the host sees it. Strides count elements.
struct MatrixArgument {
  uint64_t address = 0;
  DType dtype = DType::F16;
  std::array<int64_t, 2> shape{1, 1};
  std::array<int64_t, 2> strides{};
  std::array<int64_t, 2> batch_strides{};  // outer, inner

  MatrixArgument transposed() const;
  // The stride of an axis of length 1 means nothing, and frameworks leave anything there. This
  // gives such axes the strides that allow the most, and takes `inner` where it has the choice.
  MatrixArgument tidied(int inner) const;
  // The strongest form that holds.
  MemoryForm form() const;
  // Whether TMA can address it.
  bool fits_tma() const;
};

}  // namespace rocke::tile
