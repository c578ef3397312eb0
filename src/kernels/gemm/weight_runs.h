// A lane's part of one row of a quantised weight: some neighbouring runs of 32 along k, with their
// scales, from memory to 16-bit pairs.
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/code_pairs.h"

namespace rocke {

struct WeightForm {
  GemmMatrix b;
  std::optional<BlockForm> scale, zero;  // that are applied to each weight

  // Why it cannot be read in runs, or nothing.
  std::string_view obstacle() const;
};

// As loaded, so that nothing waits for them yet.
struct WeightRuns {
  std::vector<ir::Value> codes, high_bits, scales, zeros;

  ir::Carried carried() { return {&codes, &high_bits, &scales, &zeros}; }
};

class WeightReader {
 public:
  // The views are b, its scales and its zero points: one matrix each, with a row for each n. It
  // reads `count` runs at a time, which is 1, 2 or 4, and the rows' `length` is a multiple of that.
  WeightReader(const WeightForm& form, DType to, std::array<tile::TensorView, 3> views,
               ir::Value length, int count);

  // `k` is a multiple of the runs' length. Past an end the last repeat.
  WeightRuns fetch(ir::Value row, ir::Value k) const;
  // The eight pairs of half a run, in the order of CodePairs. `k` is that of fetch.
  std::vector<ir::Value> pairs(const WeightRuns& runs, ir::Value k, int run, int half) const;

 private:
  WeightFactors factors(const WeightRuns& runs, ir::Value k, int ahead) const;

  WeightForm form_;
  std::array<tile::TensorView, 3> views_;
  ir::Value length_;
  int count_;
  CodePairs pairs_;
};

}  // namespace rocke
