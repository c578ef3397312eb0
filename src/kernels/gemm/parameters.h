// A GEMM kernel's parameters, seen from inside the kernel.
#pragma once

#include <array>

#include "kernels/gemm/spec.h"

namespace rocke {

// A batch of matrices. A batch has two axes, which covers most views without a copy.
struct BatchedView {
  tile::GlobalView first;
  std::array<ir::Value, 2> batch_strides;  // none if there is one matrix

  tile::GlobalView at(const std::array<ir::Value, 2>& batch) const;
};

struct GemmParameters {
  ir::Value m, n, k;
  BatchedView a, b, c, bias;
  ir::Value alpha, beta;
  ir::Value batches, inner_batches;
  // For rocKE's arguments, whose alignment is known only at run time: whether the forms hold.
  ir::Value inputs_aligned, output_aligned;
};

// In the order that plan_gemm_launch passes them.
GemmParameters declare_gemm_parameters(ir::Builder& builder, const GemmSpec& spec);

}  // namespace rocke
