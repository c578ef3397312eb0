// The two passes that every softmax starts with.
#pragma once

#include "ir/math.h"
#include "kernels/rowwise/rows.h"

namespace rocke {

struct SoftmaxSums {
  using Exponential = ir::Value (*)(ir::Value);

  // Another `exponential` may give any constant times e to the power.
  SoftmaxSums(RowKernel& rows, const RowKernel::Piece& logits, Exponential exponential = ir::exp);

  // The exponential of each logit less its row's largest.
  tile::Tile powers(const tile::Tile& logits) const;

  Exponential exponential;
  tile::Tile largest;
  tile::Tile sum;  // of the powers
};

}  // namespace rocke
