// Moves rows between the order of tokens and the order of experts, as moe_sort gives it.
#pragma once

#include "kernels/operation.h"

namespace rocke {

// The elements of a quantised row that share a scale.
inline constexpr int64_t kExpertBlock = 128;

const Family& moe_rows_family();

// to[i] = x[order[i] / k]. With `scale`, they are quantised in blocks.
void add_gather(Planner& planner, const TensorArg& x, const TensorArg& order, int64_t k,
                const TensorArg& to, const TensorArg* scale);

// out[t] = the sum over j of weights[t, j] from[rows[t, j]], without the negative rows.
void add_weighted_sum(Planner& planner, const TensorArg& from, const TensorArg& rows,
                      const TensorArg& weights, const TensorArg& out);

}  // namespace rocke
