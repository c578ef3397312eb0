// Convolution as a product on the GEMM main loop, with the patches gathered as they are loaded:
//
//   y[pixel, filter]          = sum of patches[pixel, column] w[filter, column]
//   gradient[filter, column]  = sum of y[pixel, filter] patches[pixel, column]
#pragma once

#include "kernels/conv/patches.h"
#include "kernels/gemm/main_loop.h"
#include "kernels/operation.h"
#include "tile/activation.h"

namespace rocke {

struct ImplicitSpec {
  GemmConfig config;
  PatchForm patches;
  bool gradient = false;
  bool plain = false;                 // the patches are a strided matrix
  tile::MemoryForm x, other, result;  // `other` is w, or for the gradient y
  DType result_dtype = DType::F16;
  bool bias = false, residual = false;
  DType bias_dtype = DType::F32, residual_dtype = DType::F32;
  tile::Activation activation = tile::Activation::None;

  // TMA takes one tap at a time, so a tile or step does not run on from one tap into the next.
  bool by_tma() const { return config.pipeline.engine == tile::CopyEngine::Tma; }
  bool stores_by_tma() const { return config.store == tile::StorePath::Tma; }
};

std::vector<Setting> settings_of(ImplicitSpec& spec);
MainLoopPlan plan_implicit(const ImplicitSpec& spec, const Target& target);

}  // namespace rocke
