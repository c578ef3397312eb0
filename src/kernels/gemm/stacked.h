// A product whose b is made of up to three matrices, one below the other:
//
//                          | b        |
//   |______|____|____|  x  | b_below1 |
//           a              | b_below2 |
//
// This is the data gradient of a layer with several weights. The tiled kernel is `joined` if it
// reads them where they are, each step from the matrix that holds it. Otherwise they are first
// copied into one.
#pragma once

#include "kernels/gemm/parameters.h"
#include "kernels/gemm/problem.h"
#include "kernels/operation.h"

namespace rocke {

// Those of a call of gemm that follow b. What does not go with them is refused.
std::vector<TensorArg> checked_below(const Call& call);

// Adds the copies, and gives the call with their result for its b.
Call add_stacking(Planner& planner, const Call& call);

// For the call's normalized problem.
std::vector<Candidate> stacked_candidates(const Call& call, const GemmProblem& problem,
                                          const Machine& machine, int split_k);
// Why a kernel with steps of that depth cannot read them where they are, or nothing.
std::string_view obstacle_to_stacking(const GemmProblem& problem, int depth);

// As rows_of, for all of them.
TileSource stacked_rows_of(const GemmParameters& p, int count, const Batch& batch,
                           ir::Value first_row, ir::Value first_step);

}  // namespace rocke
