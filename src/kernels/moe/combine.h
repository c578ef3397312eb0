// The last step of a layer in float16: the weighted sum of each token's experts.
//
// The hidden values, and perhaps the experts' results, were rounded to float16. They may have
// overflowed or flushed where the layer's result does neither. The step looks for the signs of
// that, and computes such a token again from its row of x, with nothing narrower than float32.
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/operation.h"

namespace rocke {

// What the experts' results are held in.
inline DType results_type(DType out) { return out == DType::F16 ? DType::F16 : DType::F32; }

struct Combination {
  // Dense, with a row for each choice in the order of the experts.
  TensorArg x, hidden, results;
  // [tokens, k]: where each choice's rows are, or -1; its expert; and its weight.
  TensorArg rows, ids, weights;
  // Of the gated product and of the down product, each [experts, N, K] or its blocks.
  std::array<TensorArg, 2> matrices;
  std::array<std::optional<BlockArgument>, 2> scales;
  TensorArg out;
};

const Family& moe_combine_family();
void add_combination(Planner& planner, const Combination& combination);

}  // namespace rocke
