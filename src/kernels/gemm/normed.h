// The norm of a's rows that a call of gemm may ask for, and the step that runs it where the
// product's kernel does not.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/operation.h"

namespace rocke {

// Of a call of gemm. Norms and their keywords that make no sense are refused.
std::optional<GemmNorm> checked_norm(const Call& call);

// Adds the steps that normalise a into the workspace, and gives the product that is left.
Call add_norm_steps(Planner& planner, const Call& call);

// That product, and what those steps cost.
std::pair<Call, std::vector<Work>> norm_steps_work(const Call& call, const Machine& machine);

}  // namespace rocke
