// The online softmax: each row keeps a running maximum, and a sum of weights relative to it.
//
// The maxima are left alone until a weight of the wave would pass 256. So most steps exchange
// nothing between lanes and rescale nothing.
#pragma once

#include "tile/tile.h"

namespace rocke::attention {

class OnlineSoftmax {
 public:
  // Logits are scores times `unit`, which is positive.
  OnlineSoftmax(const tile::Team& team, const tile::Layout& scores, ir::Value unit);

  // The first add() comes before any loop.
  ir::Carried carried();

  // The weights of these scores.
  tile::Tile add(tile::Tile scores);
  // Brings what was summed with the earlier weights to the scale of the last add().
  void rescale(tile::Tile& output) const;

  struct Totals {
    tile::Tile factor;  // that normalises the output; 0 for a row that saw nothing
    tile::Tile lse;
  };
  // `sinks` is one more logit for each row, which has no value. It may be null.
  Totals finish(const tile::Tile* sinks) const;

 private:
  tile::Tile rows_of(double value) const;

  const tile::Team& team_;
  tile::Layout layout_;
  ir::Value unit_, exponent_;
  tile::Tile top_;
  // -top_ * exponent_. If that is too large to use it is NaN, and each step raises the maxima.
  tile::Tile offset_;
  tile::Tile sum_;    // of this thread's columns alone
  ir::Value raised_;  // whether the last add() did
  tile::Tile correction_;
};

// Weights as the `a` of the next product.
tile::Tile as_operand(const tile::Team& team, const tile::Tile& weights, DType dtype,
                      const tile::Layout& layout);

}  // namespace rocke::attention
