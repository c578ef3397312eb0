// Chooses a GEMM kernel for a problem, and says why.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/gemm/universal.h"

namespace rocke {

struct GemmCandidate {
  Feature feature;  // of the targets that it is for
  GemmConfig config;
  // The share of the matrix units' peak that its main loop is taken to reach. An estimate, which
  // only has to rank the candidates of one target.
  double efficiency;
  // It has no registers to spare for narrow or far accesses.
  bool needs_aligned;
};

// The configurations that ship for a target, largest tile first.
std::vector<const GemmCandidate*> gemm_candidates(const Target& target);

// For a normalized problem. Every problem has one.
GemmSpec dispatch_gemm(const GemmProblem& problem, const Target& target, int compute_units);

// Each candidate's cost, or why it cannot run, best first.
std::string explain_gemm(const GemmProblem& problem, const Target& target, int compute_units);

// The same choice for a kernel with rocKE's arguments: packed a[M, K], b[N, K] and c[M, N].
std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk, DType dtype,
                                                              const Target& target);

}  // namespace rocke
