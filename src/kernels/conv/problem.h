// A convolution or its weight gradient, and the two families that compute one.
#pragma once

#include "kernels/conv/patches.h"
#include "kernels/gemm/config.h"
#include "kernels/operation.h"
#include "tile/activation.h"

namespace rocke {

struct ConvProblem {
  Patches patches;
  TensorArg w;  // [groups, filters of a group, taps..., channels of a group]
  TensorArg y;  // [batch, out..., filters]
  // Whether w is the result, from x and y.
  bool gradient = false;
  std::optional<TensorArg> bias, residual;
  tile::Activation activation = tile::Activation::None;

  int64_t groups() const { return w.size(0); }
  int64_t filters() const { return w.size(1); }
  int64_t channels() const { return w.size(-1); }
  double size_in_bytes() const {
    return patches.x.size_in_bytes() + w.size_in_bytes() + y.size_in_bytes() * (residual ? 2 : 1);
  }
  double multiply_adds() const {
    return static_cast<double>(patches.pixels()) * static_cast<double>(w.elements());
  }
};

// What `config=` chooses: the implicit kernel's main loop, or with `pixels` the direct kernel.
struct ConvConfig {
  GemmConfig loop;
  std::optional<int> pixels;
  bool names_loop = false;  // its text did, which cannot go with `pixels`
};

std::vector<Setting> settings_of(ConvConfig& config);

// What both kernels do with their sums.
struct ConvEpilogue {
  DType result_dtype = DType::F16;
  bool bias = false, residual = false;
  DType bias_dtype = DType::F32, residual_dtype = DType::F32;
  tile::Activation activation = tile::Activation::None;

  static ConvEpilogue of(const ConvProblem& problem, const TensorArg& result);
  // Checks the types, and adds the tensors result, bias and residual.
  void add_to(Signature& signature) const;
  auto operator<=>(const ConvEpilogue&) const = default;
};

// On the matrix units, as a product with the matrix of patches.
const Family& conv_implicit_family();
std::vector<Candidate> implicit_candidates(const ConvProblem& problem, const Machine& machine);
void add_implicit(Planner& planner, ConvProblem problem, const GemmConfig& config);

// A thread for a few results. For groups too small to fill a matrix unit, and for float32.
const Family& conv_direct_family();
std::vector<Candidate> direct_candidates(const ConvProblem& problem, const Machine& machine);
void add_direct(Planner& planner, ConvProblem problem, int pixels_each);

}  // namespace rocke
