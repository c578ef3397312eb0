// A layer of experts for so few tokens that only the weights' bytes count. It needs no sort and no
// gather: see few_tokens_kernel.cpp.
#pragma once

#include "kernels/moe/layer.h"

namespace rocke {

const Family& moe_few_tokens_family();

// None for a layer that it cannot run.
std::vector<Candidate> few_tokens_candidates(const ExpertLayer& layer, const Machine& machine);

// Whether a layer's configuration is one of these. It then starts with "few_tokens=yes".
bool is_for_few_tokens(const Settings& config);
void plan_few_tokens(const ExpertLayer& layer, const Settings& config, Planner& planner);

}  // namespace rocke
