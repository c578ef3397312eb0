// With fold=yes the main loop applies a weight's scale and zero point as it widens it, so the sums
// need no scaling. A lane reads runs of 32 weights, and from LDS one scale for each:
//
//   b        | lanes 0-15: k 0-31 | lanes 16-31: k 32-63 | ...
//   scales   |       entry 0      |       entry 1        | ...
//
// A longer group's entry is repeated.
#pragma once

#include "kernels/gemm/blocks.h"
#include "tile/pipeline.h"

namespace rocke {

inline constexpr int kFoldedRun = 32;

// Whether such a weight stands for its scaled value in `to`: that is exact, or is what the format
// means. `zero` may be absent.
bool can_fold(const GemmMatrix& b, DType to, const std::optional<BlockForm>& scale,
              const std::optional<BlockForm>& zero, const Target& target);

// About how many that takes for each weight.
double folding_instructions(DType format, const Target& target);

// A step's entries of a table, for the weights that are held in the layout `weights`.
tile::Stream folded_stream(const BlockForm& table, const tile::Layout& weights,
                           const Target& target);
// Those for `rows` from `first_row`, and the step that starts at `k`.
tile::Window folded_window(const BlockView& table, const tile::Stream& stream, ir::Value first_row,
                           int rows, ir::Value k);

struct FoldedFactors {
  tile::Tile scales;  // as stored, in the layout of their stream
  DType scale_format;
  std::optional<tile::Tile> zeros;  // as f32
  bool marks_underflow;             // as in Repacking
};

// As `decoded`, for a `layout` whose slots are whole runs.
tile::Tile folded(const tile::Tile& stored, DType format, const tile::Layout& layout, DType to,
                  const FoldedFactors& factors);

}  // namespace rocke
