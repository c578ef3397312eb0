// The GEMM for some dozens to hundreds of rows and a quantised weight, on targets with wgmma. It
// decodes the weight in registers, and so reads it once and at its own width.
#pragma once

#include "kernels/gemm/problem.h"

namespace rocke {

const Family& gemm_decoding_family();

// The third side of its tile for a problem, which decides the order of the sums. It is 0 if it
// cannot run the problem.
int decoding_depth(const GemmProblem& problem, const Target& target);
// None for a problem that it cannot run. `split_k` is the caller's, or 0 for any.
std::vector<Candidate> decoding_candidates(const GemmProblem& problem, const Machine& machine,
                                           int split_k);

// Whether the problem's a_columns are applied by the copy of a that this kernel reads anyway.
bool decoding_gathers(const GemmProblem& problem, const GemmChoice& choice);
// That copy.
Repacking interleaving_for(const GemmProblem& problem, const GemmConfig& config);

// The problem has that copy for its a.
void add_gemm_decoding(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                       GemmForm form, const WorkSplit& split, NamedArguments arguments);

}  // namespace rocke
