// What the kernels of the backward pass hand each other, in the tensor Stats.
//
// A weight is 2^(score * exponent + offset), with the offset from the row's lse. A large lse has
// been rounded too coarsely for that: at 1e9 it is off by up to 32, and it no longer tells one key
// of that size from sixteen. Such a row is "coarse". The pass over queries finds its largest score
// and the logarithm of its sum anew, and both passes subtract those from its scores in turn.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// Each has a number for every query of every head. They are in pairs, which are the third axis.
enum class Statistic : uint8_t {
  Offset,  // of a coarse row, that of an lse of 0
  Delta,   // the sum of out * dout, times Units::gap
  Top,     // these two are in the units of scores, and 0 unless the row is coarse
  Rest,
  Lse,    // likewise 0 unless it is
  Flags,  // by tiles of kStatsRows queries: 1 if any is coarse. The notices follow.
};
inline constexpr int kStatisticPairs = 3;

// The rows of the stats kernel's workgroup.
inline constexpr int kStatsRows = 32;

tile::Index place_of(Statistic statistic, Value batch, Value head, Value token);

// f16 has few exponents, so weights and gaps are moved by powers of two before they are rounded.
struct Units {
  explicit Units(DType dtype);

  double lift;    // weights are 2^lift times too large
  double weight;  // that factor
  double gap;     // dout v' - sum(out dout) is multiplied by this
};

// The fused pass has neither the time nor the registers for rare inputs. What it or the stats
// kernel notices decides whether the other two passes then do the whole call again.
enum class Notice : uint8_t {
  Unsound,  // a row is coarse, or ds overflowed
  Normal,   // some ds in f16 was well clear of the subnormals
};
inline constexpr int kNotices = 2;

void give_notice(const Arguments& arguments, Notice notice);
Value needs_redoing(const Arguments& arguments, DType dtype);

// Whether a job's tile of queries, which ends with `last`, has a coarse row. One thread may ask.
Value has_coarse_row(const Arguments& arguments, const Job& job, Value last, int height);
// Whether queries [first, end) of any head of a job's KV head do. Whole waves must ask.
Value meets_coarse_row(const Arguments& arguments, const Job& job, Value first, Value end);

// Subtracted in turn from a row's scores, these leave the logarithms of its weights.
struct Shifts {
  tile::Tile top, rest;
};

// The largest score and the sum of the weights of coarse rows: an online softmax with no values.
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
