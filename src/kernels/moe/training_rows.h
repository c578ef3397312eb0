// What the training passes of a layer of experts do between their products. Tables have a row for
// each choice, in the experts' order, and `rows` says where that of [token, j] is, or -1. The rows
// of a choice that names no expert are neither read nor written.
#pragma once

#include "kernels/moe/layer.h"

namespace rocke {

const Family& moe_training_rows_family();

// hidden = activation(preactivation). Both are dense.
void add_expert_activation(Planner& planner, const ExpertLayer& layer, const TensorArg& rows,
                           const TensorArg& preactivation, const TensorArg& hidden);

// to[rows[token, j]] = from[token], times the choice's weight if it is `weighted`. With `dots`, it
// also gives the product of each from[token] with the bias of that expert's down product.
void add_spread(Planner& planner, const ExpertLayer& layer, const TensorArg& rows,
                const TensorArg& from, const TensorArg& to, bool weighted = false,
                const std::optional<TensorArg>& dots = {});

// The tables are dense. Of the last four, any may be left out.
struct ExpertActivationGradients {
  TensorArg preactivation;
  TensorArg dhidden;  // before the choice's weight
  std::optional<TensorArg> dpreactivation;
  std::optional<TensorArg> hidden;    // the activation's result again. It may be dhidden.
  std::optional<TensorArg> dweights;  // [tokens, k]: <dhidden, hidden> + dots
  std::optional<TensorArg> dots;
  bool weighs_hidden = false;  // `hidden` is written times the choice's weight
};

void add_expert_activation_backward(Planner& planner, const ExpertLayer& layer,
                                    const TensorArg& rows, const ExpertActivationGradients& of);

}  // namespace rocke
