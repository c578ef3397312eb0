// The weights of the streamed loop: what a lane loads of a row, and the numbers that it stands for.
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/code_pairs.h"

namespace rocke {

inline constexpr int kTokenGroup = 128;

// A weight stands for (code - zero) * scale, unless it is nested.
struct StreamedForm {
  GemmMatrix matrix;
  std::optional<BlockForm> scale, zero;
  // Whether the last tile may reach past the rows, and the last step past K.
  std::array<bool, 2> ragged{true, true};
  bool token_scales = false;  // the activations have an f32 scale for each kTokenGroup
  bool rescued = false;       // a sum that is not finite is computed again

  // Why the loop cannot multiply such weights by `activations`, if it cannot.
  std::string_view obstacle(DType activations) const;
  bool is_nested() const { return matrix.nested != Nested::None; }
  int run() const { return 8 * tile::kChunkBytes / bits(matrix.dtype); }  // the k of one load
  int group() const;  // no scale or zero point changes within this many k; 0 if none ever does
  // Whether the codes can be scaled before the atom, in its type.
  bool can_scale_codes(DType to, const Target& target) const;
  // Whether the zero point is taken off each code. Taking it off their sum is quicker, but leaves
  // rounding errors that do not shrink with the weights.
  bool centres_codes(DType to) const { return !is_nested() && (rescued || to == DType::F16); }
  bool scales_freely(DType to, const Target& target) const;  // at no cost, if so

  auto operator<=>(const StreamedForm&) const = default;
};

// The rows of one workgroup. They are one run, or two of half the length.
struct StreamedMatrix {
  tile::TensorView codes, scale, zero;  // [rows, ...]
  ir::Value rows, k;
  std::vector<ir::Value> first_rows;
  tile::TensorView second_codes = {};  // of the second run, if it is in a matrix of its own
  ir::Value taken = {};  // if given: the rows of each run, of which the last fills the rest of it

  // The row at `index` in a tile of `count`. Past the end it is the last.
  ir::Value row_at(ir::Value index, int count) const;
  // The same, with that run's codes for `codes`.
  StreamedMatrix of_run(size_t run) const;
};

// An index whose constant part can become an instruction's offset.
struct SplitIndex {
  ir::Value value;
  int constant = 0;
};

class StreamedWeights {
 public:
  StreamedWeights(const StreamedForm& form, DType to, const StreamedMatrix& matrix);

  // These two only load: one run, and the entries of the tables that hold at k.
  std::vector<ir::Value> fetch_run(SplitIndex row, SplitIndex k) const;
  std::vector<ir::Value> fetch_factors(SplitIndex row, SplitIndex k) const;

  // Eight of a run, in the order of `shuffled`: the codes, or with `factors` the weights.
  ir::Value eight(CodePairs::Run run, int index, const PairFactors* factors) const;
  ir::Value shuffled(ir::Value eight) const;
  // What turns a sum over the codes into one over the weights.
  WeightFactors sum_factors(std::span<const ir::Value> fetched, SplitIndex k) const;
  PairFactors pair_factors(std::span<const ir::Value> fetched, SplitIndex k) const;
  // Those that only centre the codes, if they need any.
  std::optional<PairFactors> centring(std::span<const ir::Value> fetched, SplitIndex k) const;
  // Whether most scales allow CodePairs::small_scale. Only one value is then fetched for each.
  bool has_small_scales() const;
  const CodePairs& pairs() const { return pairs_; }
  bool has_factors() const;
  // Whether the former has zeros or offsets, which take the sum of the activations.
  bool is_biased() const;

  // These two start bringing a part of a tile of `rows` to L2. They need Feature::EarlyLaunch.
  void prefetch_step(ir::Value lane, int rows, ir::Value k, int depth) const;  // by one wave
  void prefetch_start(const tile::Team& team, int rows, int depth) const;

 private:
  // Of element k of the row at `index` in a tile of `rows`.
  ir::Value address_in_tile(ir::Value index, int rows, ir::Value k) const;
  NestedRow nested_row(SplitIndex row) const;
  WeightFactors factors(std::span<const ir::Value> fetched, SplitIndex k) const;

  StreamedForm form_;
  DType to_;
  StreamedMatrix matrix_;
  ir::Builder& b_;
  CodePairs pairs_;
};

}  // namespace rocke
