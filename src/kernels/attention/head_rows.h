// What happens to a new token's heads between their product and the cache:
//
//   q   ->  RMS norm  ->  rotate
//   k   ->  RMS norm  ->  rotate  ->  / scale  ->  / the row's own scale  ->  the cache's type
//   v   ->                            / scale  ->  / the row's own scale  ->  the cache's type
//
// A few neighbouring lanes hold one head. Each has two runs of it, which turn with each other, so
// only the norm and the row's scale pass anything between lanes. With four lanes:
//
//   two halves turn     | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 |
//   only a part turns   | 0 | 0 | 1 | 2 | 3 | 1 | 2 | 3 |
//   neighbours turn     | 0 | 0 | 1 | 1 | 2 | 2 | 3 | 3 |
//
// The append kernel and the decode kernel both use this. The squares are added in one tree whatever
// the runs' length and the tensors' alignment, so the two give the same bits.
#pragma once

#include "kernels/attention/loaders.h"

namespace rocke::attention {

// Of the tensors and the number of pairs, in a spec that may be the user's.
void check_changes(const Spec& spec);

struct HeadShape {
  // `side` is 0 for q and k, and 1 for v. Runs are shortened until there are `spread` lanes.
  HeadShape(const Spec& spec, const Target& target, int side, int spread = 1);

  int dim, pairs;
  int run;     // elements
  int units;   // pairs of runs
  int lanes;   // a power of two
  int chunks;  // units of a lane
};

// Whole waves must call all of it.
class HeadRows {
 public:
  // This lane's runs of a head. Those past the head's end are zero.
  using Row = std::vector<Value>;
  struct Angles {
    Row cos, sin;  // a run for each chunk
    Value listed;  // whether the tables have the position
  };
  struct Stored {
    Row runs;
    Value scale;  // the row's own, if the cache has such
  };

  HeadRows(const Spec& spec, const Arguments& arguments, int side, const HeadShape& shape);

  // While this is on, what would be read is only brought to L2, and gives zeros.
  void set_prefetching(bool on) { prefetching_ = on; }
  const HeadShape& shape() const { return shape_; }
  Value is_first_lane() const { return equal(lane_, 0); }

  // These three only start loads, and give the tensors' own types. `at` lacks the last axis, and
  // `wanted` may be left out. The angles and the weights are empty if the call has none.
  Row read(Role role, const tile::Index& at, Value wanted = {}) const;
  Angles angles(Value position) const;
  Row weights(Role norm) const;

  static Row converted(const Row& row, DType type = DType::F32);
  // Normalised and rotated, in f32.
  Row transformed(const Row& row, const Row& weights, const Angles& angles) const;
  // As a cache of `type` holds it.
  Stored stored(const Row& row, Value head, DType type) const;
  Value dot(const Row& a, const Row& b) const;

  // `write_run` is told the column of each run, and whether the head has it.
  void each_run(const Row& row,
                const std::function<void(Value run, Value column, Value inside)>& write_run) const;
  void write(Role role, const tile::Index& at, const Row& row, Value wanted) const;
  void write(Role cache, const Slot& slot, Value head, const Stored& row, Value wanted) const;

 private:
  using Pairs = std::vector<std::array<Value, 2>>;

  Value first_pair(int chunk) const;
  Value column(int run) const;
  Value inside(int run, Value wanted) const;
  Value read_run(const tile::TensorView& view, tile::Index at, Value first, Value wanted) const;
  Pairs pairs_of(const Row& row) const;
  Row row_of(const Pairs& pairs) const;
  Value total(std::vector<Value> terms) const;
  Value largest(const Row& row) const;
  Row normalized(Row row, const Row& weights) const;

  const Arguments& a_;
  ir::Builder& b_;
  HeadShape shape_;
  int side_;
  bool neighbours_, prefetching_ = false;
  Value lane_;
};

}  // namespace rocke::attention
