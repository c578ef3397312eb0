// GGUF's K-quants, whose scales are small integers with a float16 scale of their own. A block is
// 256 weights along k, and a run is 32. A row holds the bits of its blocks sorted into planes, so
// that each can be read in wide loads:
//
//   Q4_K   | codes: K/2 bytes | headers: K/16 |                  w = d scale code - dmin min
//   Q6_K   | codes: K/2 | high bits: K/4 | scales: K/16 | d: K/128 |     w = d scale (code - 32)
//
// The codes are packed as uint4 is. A header is d and dmin, a word with the low four bits of each
// run's min, and a byte for each run: its scale, under the high two bits of its min. Q6_K has an
// int8 scale for each 16 weights, and a word of high bits, in which those of weight 8i + 4h + j
// start at bit 16h + 8i + 2j. Its rows are padded to 16 bytes.
#pragma once

#include "kernels/gemm/formats.h"

namespace rocke {

inline constexpr int kNestedBlock = 256;
inline constexpr int kWeightRun = 32;

// Of a row of `k` weights.
int64_t nested_row_bytes(Nested nested, int64_t k);

// A weight is scale (code - zero) - offset. Each is an f32, or empty if the format has none.
struct WeightFactors {
  ir::Value scale, zero, offset;
};

// One row of such a matrix. Where its `memory` allows less than a load, that goes byte by byte.
class NestedRow {
 public:
  // `stride` is an i64, between its bytes, and `length` counts its weights.
  NestedRow(const GemmMatrix& matrix, ir::Value start, ir::Value stride, ir::Value length);

  // These three only load. `count` weights from `k` are inside the row, and k is a multiple of it.
  ir::Value codes(ir::Value k, int count) const { return load(k / 2, count / 2); }
  ir::Value high_bits(ir::Value k, int count) const;  // of 16 to 64
  std::vector<ir::Value> scales(ir::Value k, int count) const;

  // Weights k to k + 8, as f32 and rounded once, and their scale.
  std::pair<ir::Value, ir::Value> weights(ir::Value k) const;

 private:
  ir::Value load(ir::Value offset, int size) const;

  GemmMatrix matrix_;
  ir::Value start_, stride_, length_;
};

// From NestedRow::scales(k, count): those of the weight `ahead` past k.
WeightFactors nested_factors(Nested nested, std::span<const ir::Value> scales, ir::Value k,
                             int ahead);

}  // namespace rocke
