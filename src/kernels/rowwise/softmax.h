// The two passes that every softmax starts with.
#pragma once

#include "kernels/rowwise/rows.h"

namespace rocke {

struct SoftmaxSums {
  SoftmaxSums(Rows& rows, const Rows::Piece& logits);

  // e to the power of each logit less its row's largest.
  tile::Tile powers(const tile::Tile& logits) const;

  tile::Tile largest;
  tile::Tile sum;  // of the powers
};

}  // namespace rocke
