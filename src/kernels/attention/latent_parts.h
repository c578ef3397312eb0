// What the two latent kernels share. An output of 512 columns is too wide for the waves that have
// its rows' scores. So some waves weigh the keys, the weights pass through LDS, and each wave that
// adds up values has all rows of a few columns.
#pragma once

#include "kernels/attention/latent.h"
#include "kernels/attention/results.h"

namespace rocke::attention {

// The sizes of a latent kernel, in elements.
struct LatentShape {
  LatentShape(const Spec& spec, const Target& target);

  int rows, keys;  // of a step
  int depth;       // of the scores' product
  int columns;     // of the output
  int width;       // of a tile of keys in LDS, which covers both
  int held;        // the columns of the queries that are in registers; the rest are in LDS
  int pad;         // after each row of those in LDS, unless they are swizzled
  int threads;
  int lds_bytes;
};

// In LDS: a step's weights, and two factors for each row. One brings the earlier sums to the scale
// of those weights, and the other normalises the sums after the last step.
struct Weights {
  static int factor_bytes(int rows) { return 2 * rows * bytes(DType::F32); }

  Weights(const tile::SharedTile& tile, Value factors);

  void rescale(const tile::Team& team, tile::Tile& sums) const;
  tile::Tile normalized(const tile::Team& team, const Assignment& work,
                        const tile::Tile& sums) const;

  tile::SharedTile tile, corrections, totals;
};

// The masks and the softmax of one job, in the waves that have its scores.
class Weigher {
 public:
  Weigher(const tile::Team& team, const Assignment& work, const tile::Layout& scores);

  ir::Carried carried() { return softmax_.carried(); }
  const Masks& masks() const { return masks_; }
  // `present` is an i64, with a bit for each of the step's keys that was read from the cache.
  void weigh(const tile::Tile& scores, Value step, Value present, const Weights& to);
  // Also writes the log-sum-exp.
  void finish(const Weights& to) const;

 private:
  const tile::Team& team_;
  const Assignment& work_;
  tile::Layout layout_;
  tile::Team
      masking_;  // made anew for each step, so that the masks hold no registers between steps
  Masks masks_;
  OnlineSoftmax softmax_;
};

void build_latent_lockstep(ir::Builder& builder, const Spec& spec, const LatentShape& shape);
void build_latent_specialized(ir::Builder& builder, const Spec& spec, const LatentShape& shape);

}  // namespace rocke::attention
