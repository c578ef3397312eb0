// What the kernels of the backward pass hand each other, in the tensor Stats.
//
// A weight is 2^(score * exponent + offset), with the offset from the row's lse. A large lse has
// been rounded too coarsely for that: at 1e9 it is off by up to 32, and it no longer tells one key
// of that size from sixteen. Such a row is "coarse". The stats kernel finds its largest score and
// the logarithm of its sum anew, and the passes subtract those from its scores in turn.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// Each has a number for every query of every head. They are in pairs, which are the third axis. One
// more pair holds the flags and the notices.
enum class Statistic : uint8_t {
  Offset,  // of a coarse row, that of an lse of 0
  Delta,   // dlse less the sum of out * dout, over dropout's factor
  Top,     // these two are in the units of scores, and 0 unless the row is coarse
  Rest,
  Factor = 6,  // of integer sums of dq, which take a fourth pair; see backward_sums.h
};
inline constexpr int kStatisticPairs = 3;

// The rows of the stats kernel's workgroup, and of a tile of the fused pass's sums.
inline constexpr int kStatsRows = 64;

tile::Index place_of(Statistic statistic, Value batch, Value head, Value token);
// The number of the tile of kStatsRows that holds a query of a sequence.
Value stats_tile(const Arguments& arguments, const Sequence& sequence, Value query);

// f16 has few exponents, so weights and gaps are moved by powers of two before they are rounded.
struct Units {
  explicit Units(const Spec& spec);

  double lift;    // weights are 2^lift times too large
  double weight;  // that factor
  double gap;     // ds is multiplied by this, where its rows have no scales of their own
};

// The fused pass sums ds along both axes, so in f16 it can give no row a scale of its own. What it
// notices decides whether the other two passes then do the whole call again.
enum class Notice : uint8_t {
  Unsound,  // ds overflowed, or integer sums will not do
  Normal,   // some ds was well clear of the subnormals
};

void set_notice(const Arguments& arguments, Notice notice, bool given);
// One thread of the first kernel does it.
void clear_notices(const Arguments& arguments);
Value needs_redoing(const Arguments& arguments, const Spec& spec);

// A tile of kStatsRows queries of one of a job's heads has a flag: 1 if any row is coarse. Those of
// a KV head lie together, by tile and then by query head, as a job on keys meets them.
Value flag_address(const Arguments& arguments, const Job& job, Value tile, Value head);
// Whether queries [first, end) of a job's heads have a coarse row. `side` is that of the job's own
// rows. Whole waves must ask.
Value meets_coarse_row(const Arguments& arguments, const Job& job, Side side, Value first,
                       Value end);

// The largest score and the sum of the weights of coarse rows: an online softmax with no values.
class RowTotals {
 public:
  RowTotals(const tile::Team& team, const tile::Layout& scores, Value unit);

  ir::Carried carried();
  // `products` are q k', and `scores` what the masks made of them.
  void add(const tile::Tile& products, const tile::Tile& scores);
  // Top and Rest, which are zeros for rows whose `lse` is 0. `sink` may be left out, and `scale`
  // multiplies the products.
  std::array<tile::Tile, 2> finish(const tile::Tile& lse, Value sink, Value scale) const;

 private:
  const tile::Team& team_;
  Value unit_;
  tile::Tile top_, sum_;
  tile::Tile reach_;  // the largest magnitude of a product
};

}  // namespace rocke::attention
