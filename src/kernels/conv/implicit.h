// Convolution as a product on the GEMM main loop, with the patches gathered as they are loaded:
//
//   y[pixel, filter]          = sum of patches[pixel, column] w[filter, column]
//   gradient[filter, column]  = sum of y[pixel, filter] patches[pixel, column]
#pragma once

#include "kernels/conv/problem.h"
#include "kernels/gemm/main_loop.h"

namespace rocke {

struct ImplicitSpec {
  GemmConfig config;
  PatchForm patches;
  bool gradient = false;
  bool plain = false;                 // the patches are a strided matrix
  tile::MemoryForm x, other, result;  // `other` is w, or for the gradient y
  ConvEpilogue epilogue;

  // TMA takes one tap at a time, so a tile or step does not run on from one tap into the next.
  bool by_tma() const { return config.pipeline.engine == tile::CopyEngine::Tma; }
  bool stores_by_tma() const { return config.store == tile::StorePath::Tma; }
  auto operator<=>(const ImplicitSpec&) const = default;
};

std::vector<Setting> settings_of(ImplicitSpec& spec);
MainLoopPlan plan_implicit(const ImplicitSpec& spec, const Target& target);
Signature implicit_signature(const ImplicitSpec& spec, const MainLoopPlan& plan);

}  // namespace rocke
