// The sums of dq in memory, to which each tile of keys of the fused pass adds its share.
//
// Floats round differently in each order. With `ordered` the sums are 32-bit integers, whose
// additions commute. Each row has a factor that takes a bound of all its partial sums to 2^30:
//
//   |sum of ds k|  <=  (sum of p) max |dp + delta| max |k|  <=  (|dout| max |v| + |delta|) max |k|
//
// Keys or values of very different sizes would leave a row too few bits under that bound. The stats
// kernel sees that, as it sees a NaN, and the pass over queries then computes dq again.
#pragma once

#include "kernels/attention/backward_job.h"

namespace rocke::attention {

// The product of one group of four waves. Its `c` also gives the order of a tile of DqSums.
tile::MmaLayouts dq_product(const Spec& spec, const Target& target, int columns);

// Where this thread's first four elements of a tile's sums are. Each next four are eight columns
// and kSumsPitch bytes further on, so those of a wave lie together. Integers lie in pairs, half of
// that apart.
Value dq_sums(const Arguments& arguments, const Spec& spec, Value thread, Value batch, Value tile,
              Value head);
inline constexpr int kSumsPitch = 32 * tile::kChunkBytes;

// Adds the first `columns` of `dq` to those from `first` on, of the kStatsRows queries at `at`.
// Only integer sums have `factors`.
void add_to_sums(const tile::Team& group, const Spec& spec, const Arguments& arguments,
                 const Sequence& sequence, const Passing& at, const tile::Tile& dq,
                 const tile::Tile& factors, Value first, int columns);
// The four sums with that number, in f32 but still times their factors.
Value load_sums(const Spec& spec, Value from, int chunk);

// The rows of a workgroup of the bounds kernel, and its threads.
inline constexpr int kBoundsRows = 128, kBoundsThreads = 256;
// For each such tile of keys: the largest |k|, minus the mean |k|, and the largest |v|^2 of a row.
ir::KernelDef build_bounds(const Spec& spec, const Target& target);

// What the stats kernel knows of a row.
struct RowSizes {
  Value dout, out;  // sums of squares
  Value delta, dlse;
  Value idle;  // whether all its ds are zero
};

// Those bounds over all keys of a job's sequence. Whole waves must make it.
class KeyBounds {
 public:
  KeyBounds(const Spec& spec, const Arguments& arguments, const Job& job);

  // A row's factor. It is negative if integers will not do.
  Value factor(const RowSizes& row) const;

 private:
  const Spec& spec_;
  Value keys_, largest_, typical_, values_;
};

}  // namespace rocke::attention
