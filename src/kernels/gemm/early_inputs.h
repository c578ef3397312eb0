// Inputs of an epilogue that are fetched during the tile's products, so that it waits for none.
//
//   a row, as a bias is    each lane loads two of every 64 columns, and lanes trade them later
//   a column               each thread loads its own rows
//   a matrix like c        TMA brings it to LDS, as a trailer or by tile::WaveReader
//
// That is for wgmma, where one workgroup fills a compute unit and no other hides its waits.
#pragma once

#include <map>

#include "kernels/gemm/epilogue.h"

namespace rocke {

class EarlyInputs {
 public:
  EarlyInputs(const MainLoop& loop, const MainLoopPlan& plan, const GemmForm& form,
              const GemmParameters& parameters)
      : loop_(loop), plan_(plan), form_(form), p_(parameters) {}

  // Makes `work` fetch them for this tile, which must outlive it.
  void request(const GemmTile& job, MainLoopJob& work);
  // The same tile, for an epilogue of the piece that starts `within` it.
  GemmTile piece_of(GemmTile job, tile::Coord within) const;

 private:
  void load_vectors(const GemmTile& job);
  tile::Tile from_lanes(const tile::Tile& held, const tile::Layout& layout, int column) const;

  const MainLoop& loop_;
  const MainLoopPlan& plan_;
  const GemmForm& form_;
  const GemmParameters& p_;
  std::map<std::array<int, 2>, tile::Tile> vectors_;  // by input, and by half of a gated tile
};

// The inputs that could go through the ring, in the order in which they get room there.
std::vector<int> stageable_inputs(const GemmForm& form);

}  // namespace rocke
