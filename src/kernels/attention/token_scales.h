// The scales of an 8-bit cache that has one for each token and head. Those of the keys multiply
// the scores' columns. Those of the values multiply the weights' columns, once their sum is taken.
//
// Each lane loads the scales of one key, some steps before their use, and tells the lanes that hold
// that column. Without such scales none of this makes any code.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/attention/steps.h"

namespace rocke::attention {

// Whole waves must call all of it.
class TokenScales {
 public:
  // `product` takes the weights.
  TokenScales(const tile::Team& team, const Assignment& work, const tile::Layout& scores,
              const tile::Mma& product);

  ir::Carried carried();
  // These start to load the scales of one more step. In the second, each lane has found its key.
  void fetch(Value step, int ahead = 0);
  void fetch(const Slot& slot);

  // With those of the oldest step, and then of_values() for the same step.
  tile::Tile of_keys(const tile::Tile& scores);
  // It may bring the product's `sums` to another scale, so no product may be running.
  tile::Tile of_values(const tile::Tile& weights, tile::Tile& sums);
  // The sums without that scale. Any that follow start from zero.
  tile::Tile finish(const tile::Tile& sums);

 private:
  tile::Tile times(const tile::Tile& tile, const std::vector<Value>& scales) const;

  const tile::Team& team_;
  const Assignment& work_;
  const tile::Layout& scores_;
  const tile::Mma& product_;
  std::array<std::vector<Value>, 2> coming_;  // of the keys and of the values, oldest first
  std::array<std::vector<Value>, 2> present_;
  std::optional<RowScales> range_;  // for weights in f16
};

}  // namespace rocke::attention
