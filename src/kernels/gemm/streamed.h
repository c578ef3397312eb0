// The GEMM for a few rows of 16-bit activations, by the loop of streamed_loop.h.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/operation.h"

namespace rocke {

const Family& gemm_streamed_family();

// Those that can run a normalized problem.
std::vector<Candidate> streamed_candidates(const GemmProblem& problem, const Machine& machine);

// Whether the kernel applies a_columns itself.
bool streamed_gathers(const GemmProblem& problem, const GemmChoice& choice);

void add_gemm_streamed(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                       const GemmForm& form, NamedArguments arguments);

}  // namespace rocke
