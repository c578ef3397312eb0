// The largest score and the sum of the weights of rows whose lse is too coarse; see statistics.h.
#pragma once

#include "kernels/attention/masks.h"

namespace rocke::attention {

// Subtracted in turn from a row's scores, these leave the logarithms of its weights.
struct Shifts {
  tile::Tile top, rest;

  tile::Tile apply(const tile::Tile& scores) const;
};

// An online softmax with no values.
class RowTotals {
 public:
  RowTotals(const tile::Team& team, const tile::Layout& scores, Value unit);

  ir::Carried carried();
  // `products` are q k', and `scores` what the masks made of them.
  void add(const tile::Tile& products, const tile::Tile& scores);
  // Zeros for rows whose `lse` is 0. `sink` may be left out, and `scale` multiplies the products.
  Shifts finish(const tile::Tile& lse, Value sink, Value scale) const;

 private:
  const tile::Team& team_;
  Value unit_;
  tile::Tile top_, sum_;
  tile::Tile reach_;  // the largest magnitude of a product
};

}  // namespace rocke::attention
