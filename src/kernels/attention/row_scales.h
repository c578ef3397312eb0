// Keeps the left operand of a product within f16's range, over the steps of a loop. Each row has a
// power of two, which starts large and falls whenever an element would overflow. The sums fall with
// it, as in the online softmax.
#pragma once

#include "tile/mma.h"

namespace rocke::attention {

class RowScales {
 public:
  RowScales(const tile::Team& team, const tile::Layout& operand);

  ir::Carried carried() { return scales_.carried(); }
  // `operand`, in the scale that this also brings the product's `sums` to.
  tile::Tile apply(const tile::Tile& operand, const tile::Mma& product, tile::Tile& sums);
  // The sums without their scales.
  tile::Tile undo(const tile::Tile& sums) const;

 private:
  const tile::Team& team_;
  tile::Tile scales_;
};

}  // namespace rocke::attention
