// The parameters of the library's GEMM kernel, and of the kernel that finishes its partial sums.
#pragma once

#include <array>

#include "kernels/gemm/spec.h"

namespace rocke {

// `loop` gives the forms of the tensor maps, so a spec without TMA needs none.
Signature gemm_signature(const GemmSpec& spec, const MainLoopPlan* loop = nullptr);

// The matrices of a batch: all of them, and those along the inner axis. Neither if there is one.
struct BatchCounts {
  ir::Value count, inner;

  // The matrix that a tile is in, and the tile's index there.
  std::pair<Batch, ir::Value> locate(ir::Value index, ir::Value per_matrix) const;
};

// The steps of all tiles from `whole` on are laid end to end, `padded` to a tile, and cut into
// `runs` of `share`. A run meets at most two tiles. What run r sums of tile t is in slot r + t.
struct Partition {
  ir::Value whole, padded, share, runs, units;
  ir::Value slots;  // each is one tile, row by row

  // A slot, up to `rows`.
  tile::TensorView slot(ir::Value index, ir::Value rows, const GemmConfig& config) const;
};

// Inside the kernel, with every view's extents filled in.
struct GemmParameters {
  GemmParameters(const Parameters& declared, const GemmForm& form);

  ir::Value m, n, k;  // n counts the columns of c
  tile::TensorView a, b, c;
  std::array<tile::TensorView, kBlockKinds> blocks;
  std::array<tile::TensorView, kInputKinds> inputs;
  std::array<tile::TensorView, 2> given;
  std::array<tile::TensorView, kBlockKinds> given_blocks;
  ir::Value alpha, beta, divisor;
  BatchCounts batches;
  ir::Value group_sizes, group_stride;  // the stride counts bytes
  Partition partition;
};

}  // namespace rocke
