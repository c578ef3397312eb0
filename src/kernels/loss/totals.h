// The sums of a cross-entropy over its tokens. `target` and `losses` are [tokens], and each step
// writes one float32.
#pragma once

#include "kernels/operation.h"

namespace rocke {

// `factor` times the number of targets that are not ignored, or times 1 if all are.
void add_target_count(Planner& planner, const TensorArg& target, int64_t ignore_index,
                      double factor, const TensorArg& count);
void add_loss_total(Planner& planner, const TensorArg& target, int64_t ignore_index,
                    const TensorArg& losses, bool mean, const TensorArg& total);

const Family& loss_total_family();

}  // namespace rocke
