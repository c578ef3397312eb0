// From the stored rows of a quantised weight to 16-bit operands, for kernels whose lanes load them
// straight to registers. A lane takes whole runs of 32 weights along k, with their scales.
//
// One mask takes two codes from a word, which are not neighbours. So a run comes out in the order
// of `position`, and the kernel reads the other operand in that order too.
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/gemm/nested.h"

namespace rocke {

struct WeightForm {
  GemmMatrix b;
  std::optional<BlockForm> scale, zero;  // that the decoder applies

  // The k, within its run, of the decoded element `index`. It is in the same eight.
  int position(int index) const;
  // Why there is no decoder for it, or nothing. K must also be a multiple of a run.
  std::string_view obstacle() const;
  auto operator<=>(const WeightForm&) const = default;
};

// As loaded, so that nothing waits for them yet.
struct WeightRuns {
  std::vector<ir::Value> codes, high_bits, scales, zeros;
  int count = 0;

  ir::Carried carried() { return {&codes, &high_bits, &scales, &zeros}; }
};

class WeightDecoder {
 public:
  // The views are of one matrix, with a row for each n. `b` needs that extent, and a table both of
  // its own. A table that the form lacks is an empty view. `to` is f16 or bf16.
  WeightDecoder(const WeightForm& form, DType to, tile::TensorView b, tile::TensorView scale,
                tile::TensorView zero, ir::Value length);

  // 1, 2 or 4 runs from `k`, which is a multiple of their length. Past an end the last repeat.
  WeightRuns fetch(ir::Value row, ir::Value k, int runs) const;

  // The 16 pairs of one run, exactly, before its factors. Q6_K's are less their 32.
  std::vector<ir::Value> codes(const WeightRuns& runs, int run) const;
  // `k` is that of fetch. Only Q6_K has other factors for the second half of a run.
  WeightFactors factors(const WeightRuns& runs, ir::Value k, int run, int half = 0) const;
  // The 16 pairs with their factors, rounded once; Q4_K's offset is rounded too. What `to` cannot
  // hold is infinite or NaN, which asks for a rescue.
  std::vector<ir::Value> decode(const WeightRuns& runs, ir::Value k, int run) const;

 private:
  std::vector<ir::Value> patterns(const WeightRuns& runs, int run) const;
  std::vector<ir::Value> centred(const WeightRuns& runs, int run, ir::Value zero) const;
  ir::Value checked_scale(ir::Value scale) const;
  ir::Value both(ir::Value number) const;

  WeightForm form_;
  DType to_;
  tile::TensorView b_, scale_, zero_;
  ir::Value length_;
  DType pairs_;        // the type whose arithmetic it uses
  ir::Value pattern_;  // two of the number whose last place is 1
};

}  // namespace rocke
