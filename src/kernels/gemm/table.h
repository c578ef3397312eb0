// The main loops that ship, for each target and kind of product.
#pragma once

#include <memory>

#include "kernels/gemm/config.h"

namespace rocke {

// What decides which loops can run a problem.
struct GemmKind {
  DType compute = DType::F16;
  int grain = 128;        // no scale changes within this many k
  int operand_bits = 0;   // of the narrower operand, where it is less than the atom's own
  bool micro = false;     // the atom applies the scales
  bool promotes = false;  // see MainLoopPlan

  auto operator<=>(const GemmKind&) const = default;
};

struct GemmRow {
  GemmConfig config;
  // The share of the matrix units' peak that its main loop is taken to reach. An estimate, which
  // only has to rank the candidates of one target.
  double efficiency;
  // It has no registers to spare for narrow or far accesses, or for sums that are scaled.
  bool tight;
  bool converts;  // narrow operands, on their way from LDS
};

// Largest tile first.
std::shared_ptr<const std::vector<GemmRow>> gemm_rows(const GemmKind& kind, const Target& target);

}  // namespace rocke
