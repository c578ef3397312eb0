// A GEMM on particular matrices, and its launch.
#pragma once

#include "kernels/gemm/spec.h"

namespace rocke {

struct GemmProblem {
  tile::MatrixArgument a;                    // M x K
  tile::MatrixArgument b;                    // N x K
  tile::MatrixArgument c;                    // M x N
  std::optional<tile::MatrixArgument> bias;  // M or 1, by N or 1
  std::array<int64_t, 2> batches{1, 1};      // outer, inner
  float alpha = 1;
  float beta = 0;
  tile::Activation activation = tile::Activation::None;

  int64_t m() const { return c.shape[0]; }
  int64_t n() const { return c.shape[1]; }
  int64_t k() const { return a.shape[1]; }

  // The same work in the form that kernels do best: tidy strides, and rows of c contiguous. Sizes
  // past the limits are a ValueError.
  GemmProblem normalized() const;
};

// The spec that runs a normalized problem with `config`. If the matrices do not allow its copies,
// that is a ValueError.
GemmSpec gemm_spec_for(const GemmProblem& problem, GemmConfig config);

// The workgroups that would each take one tile.
int64_t gemm_workgroups(const GemmProblem& problem, const GemmConfig& config);

// A workgroup for each tile. A persistent kernel works on any smaller grid of whole clusters too.
LaunchPlan plan_gemm_launch(const GemmPlan& plan, const GemmProblem& problem);

}  // namespace rocke
