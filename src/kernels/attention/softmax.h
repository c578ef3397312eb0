// The online softmax: each row keeps a running maximum, and a sum of weights relative to it.
#pragma once

#include "tile/tile.h"

namespace rocke::attention {

class OnlineSoftmax {
 public:
  // Logits are scores times `unit`, which is positive. If `lazy`, a maximum is left alone until a
  // weight would pass 256, so the output is seldom rescaled.
  OnlineSoftmax(const tile::Team& team, const tile::Layout& scores, ir::Value unit, bool lazy);

  ir::Carried carried() { return tile::operator+(top_.carried(), sum_.carried()); }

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
  const tile::Team& team_;
  tile::Layout layout_;
  ir::Value unit_, exponent_;
  bool lazy_;
  tile::Tile top_;
  tile::Tile sum_;  // of this thread's columns alone
  tile::Tile correction_;
};

// Weights as the `a` of the next product.
tile::Tile as_operand(const tile::Team& team, const tile::Tile& weights, DType dtype, const tile::Layout& layout);

}  // namespace rocke::attention
