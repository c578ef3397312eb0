// A product with several b, whose columns follow one another in the result.
//
//            b      b1   b2
//   a  x  |______|____|____|
//
// A kernel that takes them all is `joined`. Otherwise each has a launch into its own columns. A
// gate or a function needs the whole row, so for those the launches leave their sums in the
// workspace, and a product with no K applies the epilogue to them.
#pragma once

#include "kernels/gemm/problem.h"
#include "kernels/operation.h"

namespace rocke {

// These two take any problem, also one with a single b. It need not be normalized.
std::vector<Candidate> several_candidates(const GemmProblem& problem, const Machine& machine,
                                          int split_k);
// Unless it is joined, the choice is for b and the matrices like it. The others get their own best.
void add_several_launches(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                          int split_k);

}  // namespace rocke
