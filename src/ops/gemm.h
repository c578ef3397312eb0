// out = activation(alpha a b + beta out + bias), for a[..., M, K] and b[..., K, N].
#pragma once

#include "kernels/gemm/config.h"
#include "ops/broadcast.h"
#include "ops/context.h"
#include "ops/kernel_table.h"
#include "tile/activation.h"

namespace rocke {

struct GemmCall {
  Tensor a, b, out;
  std::optional<Tensor> bias;  // broadcast to the shape of `out`
  float alpha = 1;
  float beta = 0;  // at 0, `out` is not read
  tile::Activation activation = tile::Activation::None;
  std::optional<GemmConfig> config;  // in place of the dispatcher's choice
};

// The leading axes broadcast as in NumPy.
Extents gemm_shape(const Tensor& a, const Tensor& b);

void gemm(OpContext& context, GemmCall call);

KernelChoice explain_gemm(const GemmCall& call, const Target& target, int compute_units);

}  // namespace rocke
