// The loop of products with so few rows (tokens) that only the weights' bytes count. A workgroup
// takes some rows of the weights and all of K, and its waves take the steps along K in turn:
//
//                 wave 0    wave 1    wave 0    wave 1
//   tokens      |_________|_________|_________|_________|    memory -> the wave's LDS -> atom
//   16 weight   |         |         |         |         |
//   rows, times |  step   |  step   |  step   |  step   |    memory -> registers -> atom
//   a few       |_________|_________|_________|_________|
//
// A lane loads runs of 16 bytes of one row, and the weights are the atom's tall operand. It gets
// their codes, which are exact in 16 bits, and the scales are applied to the float32 sums.
//
// The atom adds the runs of the two or four lanes that share a row. If those have different scales,
// each lane gets columns of its own, in which the other lanes' activations are zero. A lane then
// receives the sums of its own run, but a pass of the atom serves fewer tokens:
//
//              columns of lane 0   lane 1   lane 2   lane 3
//   run of lane 0 |  tokens 0, 1  |   0    |   0    |   0    |
//   run of lane 1 |       0       |  0, 1  |   0    |   0    |  ...
//
// For more tokens, the codes are scaled before the atom instead, where the target can.
//
// No wave meets another until the end, when their sums are added in LDS in a fixed order.
#pragma once

#include "kernels/gemm/streamed_plan.h"

namespace rocke {

struct TokenValues {
  ir::Value eight;  // of the loop's type
  ir::Value scale;  // if the form has token_scales
};

// One token's activations. `fetch` only loads the eight from k, and `values` takes what it gave.
// Each aligned 16 lanes call them for one kTokenGroup, in order.
struct TokenReader {
  std::function<std::vector<ir::Value>(ir::Value k)> fetch;
  std::function<TokenValues(std::span<const ir::Value>)> values;
  // If given, it loads what all tokens need at k. `values` gets that after the token's own.
  std::function<std::vector<ir::Value>(ir::Value k)> fetch_common = {};
};
using TokenReaders = std::function<TokenReader(ir::Value token)>;

// For a row of the loop's type whose elements are `step` bytes apart, in pieces of `width`.
TokenReader token_reader(ir::Value row, ir::Value step, int width);

// Orders the LDS accesses of one wave's lanes.
void sync_wave(ir::Builder& builder);

// What all waves do within their first step, also those that have none. Either may be left out.
struct FirstStep {
  std::function<void()> before_tokens;  // between the loads of the weights and of the activations
  std::function<void()> meanwhile;      // after both, and before anything waits for them
};

class StreamLoop {
 public:
  StreamLoop(const tile::Team& team, const StreamPlan& plan);
  // The same loop in the same LDS, for fewer tokens.
  StreamLoop for_tokens(int tokens) const;

  // Starts bringing the first step of all waves to L2, where the target can. It reads nothing.
  void prefetch(const StreamedMatrix& weights) const;
  std::vector<ir::Value> zeros() const;
  // The sums over this wave's steps, which are number `first` and each `waves` after it.
  std::vector<ir::Value> multiply(const StreamedMatrix& weights, const TokenReaders& tokens,
                                  ir::Value first, int waves,
                                  const FirstStep& first_step = {}) const;
  // The rows of the tile whose sums this lane gets.
  std::vector<ir::Value> lane_rows() const;
  // Puts a wave's sums in its LDS, in place of its activations. `change` is given an index into
  // lane_rows, a token that may be past the tile's, and their sum.
  using Change = std::function<ir::Value(int row, ir::Value token, ir::Value sum)>;
  void leave(const std::vector<ir::Value>& sums, const Change& change = {}) const;
  // After a barrier: the sum of what all waves left.
  ir::Value sum(ir::Value token, ir::Value row) const;

 private:
  class Steps;

  ir::Value lane_row() const;
  ir::Value lane_along_k() const;
  // The token of a lane's sum in one column of one pass.
  SplitIndex token_of(int pass, int column) const;

  const tile::Team& team_;
  StreamPlan plan_;
  int wave_lds_;
  ir::Value lds_, own_lds_, lane_;
};

}  // namespace rocke
