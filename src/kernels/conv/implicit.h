// Convolution as a product on the GEMM main loop, with the patches gathered as they are loaded:
//
//   y[pixel, filter]          = sum of patches[pixel, column] w[filter, column]
//   gradient[filter, column]  = sum of y[pixel, filter] patches[pixel, column]
#pragma once

#include "kernels/conv/problem.h"
#include "kernels/gemm/main_loop.h"

namespace rocke {

// The channels of one copy by TMA.
inline constexpr int kPanelChannels = 64;

struct ImplicitSpec {
  GemmConfig config;
  PatchForm patches;
  bool gradient = false;
  bool plain = false;                 // the patches are a strided matrix
  bool phased = false;                // a data gradient: see phases_together
  bool scatters = false;              // it has a stride, so a tile's rows lie apart in the result
  tile::MemoryForm x, other, result;  // `other` is w, or for the gradient y
  ConvEpilogue epilogue;
  bool tabled = false;  // the epilogue's terms go through an AffineTable, as those of a norm must
  bool stages_residual = false;  // TMA may bring it through the pipeline

  // TMA takes one tap at a time, so each tap's channels are rounded up to whole steps or panels.
  bool by_tma() const { return config.pipeline.engine == tile::CopyEngine::Tma; }
  bool stores_by_tma() const { return config.store == tile::StorePath::Tma; }
  auto operator<=>(const ImplicitSpec&) const = default;
};

// With one team a bias alone is read where it is used, which leaves the pipeline all its LDS.
inline bool is_tabled(const ConvEpilogue& epilogue, const GemmConfig& config) {
  return epilogue.has_norm() || (epilogue.has_terms() && config.teams > 1);
}

std::vector<Setting> settings_of(ImplicitSpec& spec);
MainLoopPlan plan_implicit(const ImplicitSpec& spec, const Target& target);
Signature implicit_signature(const ImplicitSpec& spec, const MainLoopPlan& plan);

}  // namespace rocke
