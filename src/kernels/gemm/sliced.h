// The GEMM for results so small that whole tiles would leave most of the GPU idle.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/operation.h"

namespace rocke {

const Family& gemm_sliced_family();

// Those that can run a normalized problem.
std::vector<Candidate> sliced_candidates(const GemmProblem& problem, const Machine& machine);

void add_gemm_sliced(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                     const GemmForm& form, const NamedArguments& arguments);

}  // namespace rocke
