// The body of the main loop: what a step does with the tiles that the pipeline brings.
#pragma once

#include "kernels/gemm/main_loop.h"

namespace rocke {

class Sums {
 public:
  // They start at zero.
  Sums(const tile::Team& team, const tile::Mma& mma, const MainLoopPlan& plan);

  // Runs the pipeline's loop.
  void add(tile::Pipeline& pipe, const MainLoopJob& job);
  // After the last add.
  tile::Tile of_part(int part) const;

 private:
  // A step's blocks, by kind, then by span, then by part of a or half of b.
  using Blocks = std::array<std::vector<tile::Tile>, kBlockKinds>;

  tile::Layout block_layout(BlockIndex kind) const;
  int lanes_apart(const MainLoopJob& job, BlockIndex kind) const;
  Blocks fetch(const MainLoopJob& job, ir::Value step) const;
  Blocks copied(Blocks blocks) const;
  Blocks dealt(const MainLoopJob& job, Blocks blocks, ir::Value step) const;
  tile::Tile block_at(const MainLoopJob& job, const Blocks& blocks, BlockIndex kind, int span,
                      int index) const;
  const tile::Operand& held(int side, int index, bool micro = false) const;
  tile::Operand operand(int side, int index, int span, const tile::Tile* zeros) const;
  void multiply(const MainLoopJob& job, const Blocks& blocks, int part);
  void multiply_micro(int part);
  tile::Tile column_scales(const MainLoopJob& job, const Blocks& blocks, int span,
                           int product) const;
  ir::Value product_of_scales(ir::Value x, ir::Value y) const;
  void promote(tile::Tile& sums, const tile::Tile& product,
               const std::vector<tile::Tile>& scales) const;

  int rows(int side) const { return plan_.streams[side].shape[0]; }
  int pieces(BlockIndex kind) const { return kind == kScaleA ? plan_.parts : plan_.form.halves(); }
  tile::Layout half_layout() const { return mma_.c().piece({rows(0), rows(1)}); }

  const tile::Team& team_;
  const tile::Mma& mma_;
  const MainLoopPlan& plan_;
  std::vector<tile::Tile> sums_;       // by part, then by product
  std::vector<tile::Operand> held_;    // this step's tiles, by stream
  std::optional<tile::Tile> product_;  // this step's latest, if the sums are promoted
  int batch_ = 1;                      // the steps whose blocks are fetched at once
};

}  // namespace rocke
