// Batch invariance: which choices give a row of the result the same bits, whatever M is.
//
// A sum's bits depend on which terms each atom takes, on the order of the atoms, and on where the
// sum is scaled or rounded. They do not depend on a tile's rows or columns, on the pipeline, or on
// which side is which. So a problem has one order along K, which follows from its types and its
// scales, and every tile that sums in that order may run it.
#pragma once

#include "kernels/gemm/problem.h"

namespace rocke {

class InvariantOrder {
 public:
  // The problem must outlive this.
  InvariantOrder(const GemmProblem& problem, const Target& target);

  // How a choice sums in another order, or nothing.
  std::string_view obstacle(const GemmChoice& choice) const;

 private:
  // What decides the terms of each atom, and those between two roundings.
  std::array<int, 3> order_of(const GemmConfig& config) const;

  const GemmProblem& problem_;
  DType compute_;
  bool converts_ = false;      // a narrow operand, on its way to the atom
  bool promotes_ = false;      // see MainLoopPlan
  bool moves_scales_ = false;  // their layout would else decide which terms an atom takes
  bool any_atom_ = false;      // all of the target's sum alike
  int decoding_depth_ = 0;     // if that kernel can run it, no other does
  std::array<int, 3> order_{};
};

}  // namespace rocke
