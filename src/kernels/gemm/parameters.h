// A GEMM kernel's parameters, seen from inside the kernel.
#pragma once

#include <array>

#include "kernels/gemm/spec.h"

namespace rocke {

// A batch has two axes, which covers most views without a copy.
using Batch = std::array<ir::Value, 2>;

struct BatchedView {
  tile::TensorView first;
  Batch batch_strides;  // none if there is one matrix

  tile::TensorView at(const Batch& batch) const;
};

// A pointer and its strides, and then any extent that is not given. add_matrix passes them.
BatchedView declare_matrix(ir::Builder& b, std::string_view name, const GemmMatrix& matrix,
                           std::array<ir::Value, 2> extents, bool batched);
void add_matrix(LaunchPlan& launch, const tile::MatrixArgument& matrix, std::array<bool, 2> extents,
                bool batched);

// The steps of all tiles from `whole` on are laid end to end, `padded` to a tile, and cut into
// `runs` of `share`. A run meets at most two tiles. What run r sums of tile t is in slot r + t.
struct Partition {
  ir::Value whole, padded, share, runs, units;
  ir::Value slots;  // each is one tile, row by row

  // A slot, up to `rows`.
  tile::TensorView slot(ir::Value index, ir::Value rows, const GemmConfig& config) const;
};

struct GemmParameters {
  ir::Value m, n, k;  // n counts the columns of c
  BatchedView a, b, c;
  std::array<BatchedView, kBlockKinds> blocks;
  std::array<BatchedView, kInputKinds> inputs;
  std::array<BatchedView, 2> given;
  std::array<BatchedView, kBlockKinds> given_blocks;
  ir::Value alpha, beta, divisor;
  ir::Value batches, inner_batches;
  ir::Value group_sizes, group_stride;  // the stride counts bytes
  Partition partition;
  // For rocKE's arguments, whose alignment is known only at run time: whether the forms hold.
  ir::Value inputs_aligned, output_aligned;

  // The matrix of the batch that a tile is in, and the tile's index there.
  std::pair<Batch, ir::Value> locate(ir::Value index, ir::Value per_matrix) const;
};

// In the order that plan_gemm_launch passes them.
GemmParameters declare_gemm_parameters(ir::Builder& builder, const GemmSpec& spec);

}  // namespace rocke
