// Moves rows between the order of tokens and the order of experts, as moe_sort gives it.
#pragma once

#include "kernels/moe/layer.h"

namespace rocke {

// What the experts' results are held in, in a layer of float16.
inline DType results_type(DType out) { return out == DType::F16 ? DType::F16 : DType::F32; }

// What the two products leave. Both are dense.
struct ExpertRows {
  TensorArg hidden, results;
};

struct LayerRows {
  TensorArg rows;  // [tokens, k]: each choice's among the routed ones, or -1
  ExpertRows routed;
  std::optional<ExpertRows> shared;  // with a row for each token
};

const Family& moe_rows_family();

// to[i] = x[order[i] / k]. With `scale`, they are quantised in as many groups as that has columns.
void add_gather(Planner& planner, const TensorArg& x, const TensorArg& order, int64_t k,
                const TensorArg& to, const std::optional<TensorArg>& scale = {});

// The layer's last step. Weights with no axes are all one.
void add_weighted_sum(Planner& planner, const ExpertLayer& layer, const LayerRows& from);

// The same sum for a layer in float16, which may compute a token again.
const Family& moe_combine_family();
void add_combination(Planner& planner, const ExpertLayer& layer, const LayerRows& from);

// What the shared expert's result is multiplied by.
ir::Value shared_weight(ir::Value logit);

}  // namespace rocke
