// What the latent kernels share. An output of 512 columns is too wide for the waves that have
// its rows' scores. So some waves weigh the keys, the weights pass through LDS, and each wave that
// adds up values has all rows of a few columns.
//
// Under batch invariance each segment of keys has a softmax of its own. No registers are left for
// the segments so far, so a workgroup folds those in rows of its own at the end of Role::Parts.
#pragma once

#include "kernels/attention/latent.h"
#include "kernels/attention/results.h"

namespace rocke::attention {

inline constexpr int kRawScorers = 3;  // waves that share the depth of the scores, with raw=yes

// The sizes of a latent kernel, in elements.
struct LatentShape {
  LatentShape(const Spec& spec, const Target& target);

  int rows, keys;  // of a step
  int depth;       // of the scores' product
  int columns;     // of the output
  int width;       // of a tile of keys in LDS, which covers both
  int held;        // the columns of the queries that are in registers; the rest are in LDS
  int pad = 0;     // after each row of those in LDS, unless they are swizzled
  int threads;
  int lds_bytes;
};

// The steps of a job that share a softmax.
struct Segment {
  Value first, end;
  Value last;  // whether the job ends with it; left out if it always does
};
void for_each_segment(const Assignment& work, const ir::Carried& carried,
                      const std::function<void(const Segment&)>& body);

// In LDS: a step's weights, and two factors for each row. One brings the earlier sums to the scale
// of those weights, and the other normalises the sums after the last step. Batch invariance
// adds three that fold a segment: of the earlier ones, of this one, and of both beside a sink.
struct Weights {
  static int factor_bytes(int rows) { return 2 * rows * bytes(DType::F32); }
  static int fold_bytes(int rows) { return 3 * rows * bytes(DType::F32); }

  Weights(const tile::SharedTile& tile, Value factors, Value folds);

  void rescale(const tile::Team& team, tile::Tile& sums) const;
  // Ends a segment for these columns. `column` and `write` are as for write_rows.
  void finish(const tile::Team& team, const Assignment& work, const Segment& segment,
              const tile::Tile& sums, Value column,
              const std::function<void(const RowRange&, const tile::Tile&)>& write) const;

  tile::SharedTile tile, corrections, totals, earlier, latest, beside_sink;
};

// The masks and the softmax of one job, in the waves that have its scores.
class Weigher {
 public:
  Weigher(const tile::Team& team, const Assignment& work, const tile::Layout& scores,
          DType weights);

  ir::Carried carried();
  const Masks& masks() const { return masks_; }
  // `present` is an i64, with a bit for each of the step's keys that was read from the cache.
  void weigh(const tile::Tile& scores, Value step, Value present, const Weights& to);
  // Ends a segment, and after the last writes the log-sum-exp.
  void finish(const Segment& segment, const Weights& to);

 private:
  const tile::Team& team_;
  const Assignment& work_;
  tile::Layout layout_;
  tile::Team
      masking_;  // made anew for each step, so that the masks hold no registers between steps
  Masks masks_;
  OnlineSoftmax softmax_;
  std::vector<Fold> folds_;  // of this thread's rows, under batch invariance
};

void build_latent_lockstep(ir::Builder& builder, const Spec& spec, const LatentShape& shape);
void build_latent_raw(ir::Builder& builder, const Spec& spec, const LatentShape& shape);
void build_latent_specialized(ir::Builder& builder, const Spec& spec, const LatentShape& shape);

}  // namespace rocke::attention
