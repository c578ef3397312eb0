// A grouped product whose tiles are as tall as their groups need, on targets with wgmma.
#pragma once

#include "kernels/gemm/problem.h"

namespace rocke {

const Family& gemm_ragged_family();

// None for a problem that it cannot run.
std::vector<Candidate> ragged_candidates(const GemmProblem& problem, const Machine& machine);

// `arguments` are those of the GEMM kernel.
void add_gemm_ragged(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                     const GemmForm& form, const NamedArguments& arguments);

}  // namespace rocke
