// The weights of the streamed loop: what a lane loads of a row, and the numbers that it stands for.
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/nested.h"

namespace rocke {

// A weight stands for (code - zero) * scale.
struct StreamedForm {
  GemmMatrix matrix;
  std::optional<BlockForm> scale, zero;
  // Whether the last tile may reach past the rows, and the last step past K.
  std::array<bool, 2> ragged{true, true};

  // Why the loop cannot multiply such weights by `activations`, if it cannot.
  std::string_view obstacle(DType activations) const;
  int run() const { return 8 * tile::kChunkBytes / bits(matrix.dtype); }  // the k of one load
  int group() const;  // no scale or zero point changes within this many k; 0 if none ever does

  auto operator<=>(const StreamedForm&) const = default;
};

// The rows of one workgroup. They are one run, or two of half the length.
struct StreamedMatrix {
  tile::TensorView codes, scale, zero;  // [rows, ...]
  ir::Value rows, k;
  std::vector<ir::Value> first_rows;

  // The row at `index` in a tile of `count`. Past the end it is the last.
  ir::Value row_at(ir::Value index, int count) const;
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

  // Codes 8 * eighth and the seven after it, in the order of `shuffled`, as `to`.
  ir::Value codes(std::span<const ir::Value> run, int eighth) const;
  ir::Value shuffled(ir::Value eight) const;
  WeightFactors factors(std::span<const ir::Value> fetched, SplitIndex k) const;
  bool has_factors() const { return form_.scale || is_nested() || is_biased(); }
  // Whether there are zeros or offsets, which take the sum of the activations.
  bool is_biased() const;

  // Starts bringing the first `depth` of k to L2, where the target can.
  void prefetch(const tile::Team& team, int rows, int depth, int mode) const;

 private:
  ir::Value integer_pair(std::span<const ir::Value> run, int eighth, int pair) const;
  ir::Value fp4_pair(ir::Value word, int pair) const;
  ir::Value byte_pair(ir::Value word, int pair) const;
  bool subtracts_pairs() const;
  bool is_nested() const { return form_.matrix.nested != Nested::None; }
  NestedRow nested_row(SplitIndex row) const;
  int integer_bits() const { return form_.matrix.nested == Nested::Q6K ? 6 : 4; }
  int middle_code() const;

  StreamedForm form_;
  DType to_;
  StreamedMatrix matrix_;
  ir::Builder& b_;
  ir::Value unknown_zero_;
};

}  // namespace rocke
