// The GEMM configurations that ship, and the work that each makes of a problem.
#pragma once

#include <memory>

#include "kernels/gemm/config.h"
#include "kernels/gemm/problem.h"
#include "kernels/gemm/universal.h"
#include "kernels/operation.h"

namespace rocke {

// What decides which loops can run a problem.
struct GemmKind {
  DType compute = DType::F16;
  int grain = 128;            // no scale changes within this many k
  int operand_bits = 0;       // of the narrower operand, where it is less than the atom's own
  bool micro = false;         // the atom applies the scales
  bool promotes = false;      // see MainLoopPlan
  int b_bits = 0;             // if it has groups, on AMD
  bool gated_groups = false;  // where TMA loads them
  bool folds = false;         // see folded.h

  auto operator<=>(const GemmKind&) const = default;
};

struct GemmRow {
  GemmConfig config;
  double efficiency;  // as in Work
  // It has no registers to spare for narrow or far accesses, or for sums that are scaled.
  bool tight;
  bool converts;  // narrow operands, on their way from LDS
  // One of the many sizes that are there to fill the GPU evenly. Only aligned operands get them,
  // and only the best few are listed for a problem.
  bool fitted = false;
};

// The usual rows, largest tile first, and then the fitted ones.
std::shared_ptr<const std::vector<GemmRow>> gemm_rows(const GemmKind& kind, const Target& target);

// The usual configurations for 16-bit operands on a target, largest tile first.
std::vector<std::string> gemm_configs(const Target& target);

// For a normalized problem. `split_k` is the caller's, or 0 for any.
std::vector<Candidate> gemm_candidates(const GemmProblem& problem, const Machine& machine,
                                       int split_k);

// Those of them that run the tiled kernel. If the problem has several b, these join them.
std::vector<Candidate> tiled_candidates(const GemmProblem& problem, const Machine& machine,
                                        int split_k);

// The best, and why, for a kernel with rocKE's arguments: packed a[M, K], b[N, K] and c[M, N].
std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk,
                                                              DType dtype, const Target& target);

}  // namespace rocke
