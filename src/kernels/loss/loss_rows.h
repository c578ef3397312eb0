// The steps of a cross-entropy that are no products, as jobs on the row skeleton.
#pragma once

#include "kernels/rowwise/job.h"

namespace rocke {

struct LossRule {
  int64_t ignore_index = -100;
  double smoothing = 0;
  double logit_scale = 1;  // comes before the cap
  std::optional<double> softcap;
};

// Each token's loss from its logits [tokens, vocabulary]. `target` and `losses` are [tokens].
RowJob token_loss_job(const LossRule& rule, const TensorArg& logits, const TensorArg& target,
                      const TensorArg& losses);

// What a token's gradient is multiplied by: factor * dloss[token] / divisor. The logits' own scale
// is left to the factor.
struct GradientScale {
  double factor = 1;
  std::optional<TensorArg> dloss, divisor;
};

// Makes that job also replace the logits by their gradient.
void add_logit_gradients(RowJob& job, const GradientScale& scale);

// Each of these steps writes one float32. `target` and `losses` are [tokens].
// `factor` times the number of targets that are not ignored, or times 1 if all are.
void add_target_count(Planner& planner, const LossRule& rule, const TensorArg& target,
                      double factor, const TensorArg& count);
void add_loss_total(Planner& planner, const LossRule& rule, const TensorArg& target,
                    const TensorArg& losses, bool mean, const TensorArg& total);

const Family& token_loss_family();
const Family& loss_total_family();

}  // namespace rocke
