// The step of a cross-entropy that turns each token's logits into its loss and their gradient.
#pragma once

#include "kernels/operation.h"

namespace rocke {

struct TokenLossJob {
  // [tokens, vocabulary]. Each row starts on 16 bytes, and is padded to a multiple of them.
  TensorArg logits;
  TensorArg target, losses;  // [tokens]
  int64_t ignore_index = -100;
  double smoothing = 0;
  double logit_scale = 1;  // comes before the cap
  std::optional<double> softcap;
  // With a factor, the logits are replaced by their gradient times factor * dloss[token] / divisor.
  // The logits' own scale is left to the factor.
  std::optional<double> factor;
  std::optional<TensorArg> dloss, divisor;
};

// What is left at -1 is chosen from the vocabulary, and never from the number of tokens.
struct TokenLossConfig {
  int threads = -1;  // that share a row
  int runs = 2;      // of 16 bytes, that a thread takes in a step
  int kept = -1;     // steps of a row that wait in LDS
};

void add_token_losses(Planner& planner, const TokenLossJob& job, TokenLossConfig config);

const Family& token_loss_family();

}  // namespace rocke
