// Scales in f32 that vary along k travel with their tiles through the pipeline. They are then as
// far ahead as the tiles are, and take no registers on the way.
#pragma once

#include "kernels/gemm/blocks.h"
#include "tile/pipeline.h"

namespace rocke {

// The scales of one step, for a part of a or a half of b.
class StagedScales {
 public:
  // `held` is one element wide, and says who needs the scale of which row. Runs of `alike` rows
  // have one scale, and a step has `spans` of them along k.
  StagedScales(const tile::Layout& held, int alike, int spans, const Target& target);

  const tile::Stream& stream() const { return stream_; }
  // For the rows from `first_row`, and spans of `span` elements from `k`. Past the table's end its
  // last entries repeat.
  tile::Window window(const BlockView& scales, ir::Value first_row, ir::Value k, int span) const;
  // Those of one span, in the layout `held`, from a tile that was read as the stream says.
  tile::Tile of_span(const tile::Tile& read, int span) const;

 private:
  tile::Layout held_;
  int grain_;  // rows for each entry in LDS
  tile::Stream stream_;
};

}  // namespace rocke
