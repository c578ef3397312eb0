// Moves rows between the order of tokens and the order of experts, as moe_sort gives it.
#pragma once

#include "kernels/operation.h"

namespace rocke {

// The elements of a quantised row that share a scale.
inline constexpr int64_t kExpertBlock = 128;

// The ports of the gated product and of the down product.
constexpr std::array<std::string_view, 2> kWeightPorts = {"w_gate_up", "w_down"};
constexpr std::array<std::string_view, 2> kScalePorts = {"scale_gate_up", "scale_down"};

// The weights that share a scale along one axis.
inline int64_t block_along(const TensorArg& weights, const TensorArg& scales, int axis) {
  return scales.size(axis) == weights.size(axis) ? 1 : kExpertBlock;
}

// What the experts' results are held in.
inline DType results_type(DType out) { return out == DType::F16 ? DType::F16 : DType::F32; }

const Family& moe_rows_family();

// to[i] = x[order[i] / k]. With `scale`, they are quantised in blocks.
void add_gather(Planner& planner, const TensorArg& x, const TensorArg& order, int64_t k,
                const TensorArg& to, const TensorArg* scale);

// out[t] = the sum over j of weights[t, j] from[rows[t, j]], without the negative rows.
void add_weighted_sum(Planner& planner, const TensorArg& from, const TensorArg& rows,
                      const TensorArg& weights, const TensorArg& out);

// The same sum for a `layer` in float16, which may compute a token again. `x`, `hidden` and
// `results` are dense, with a row for each choice in the order of the experts.
const Family& moe_combine_family();
void add_combination(Planner& planner, const Call& layer, const TensorArg& rows, const TensorArg& x,
                     const TensorArg& hidden, const TensorArg& results);

}  // namespace rocke
