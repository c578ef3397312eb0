// The GEMM configurations that ship, and a model of their time.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/gemm/universal.h"
#include "kernels/operation.h"

namespace rocke {

// The configurations that ship for 16-bit operands on a target, largest tile first.
std::vector<std::string> gemm_configs(const Target& target);

// For a normalized problem. `split_k` is the caller's, or 0 for any.
std::vector<Candidate> gemm_candidates(const GemmProblem& problem, const Machine& machine,
                                       int split_k);

// The best, and why, for a kernel with rocKE's arguments: packed a[M, K], b[N, K] and c[M, N].
std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk,
                                                              DType dtype, const Target& target);

}  // namespace rocke
