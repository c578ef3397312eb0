// The GEMM family: c = activation(alpha a b' + beta c + bias), where a is M x K and b is N x K.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/gemm/main_loop.h"
#include "tile/activation.h"

namespace rocke {

struct GemmBias {
  GemmMatrix matrix;
  std::array<bool, 2> varies{false, true};  // along m, along n
  bool operator==(const GemmBias&) const = default;
};

enum class GemmArguments : uint8_t {
  Strided,  // those of plan_gemm_launch, on a grid along x
  Packed,   // rocKE's: (A, B, C, M, N, K), on a grid of (N tiles, M tiles, batch)
};

// What a kernel assumes of the problem. Sizes, strides and scalars are run-time arguments.
struct GemmForm {
  GemmMatrix a, b, c;
  std::optional<GemmBias> bias;
  bool alpha = false;
  bool beta = false;
  tile::Activation activation = tile::Activation::None;
  bool batched = false;
  GemmArguments arguments = GemmArguments::Strided;

  bool operator==(const GemmForm&) const = default;
};

// With a target, a spec fully determines its kernel.
struct GemmSpec {
  std::string name;  // empty for one that describes the kernel
  GemmConfig config;
  GemmForm form;

  bool operator==(const GemmSpec&) const = default;
};

// All but the name, which is not part of the text.
std::vector<Setting> settings_of(GemmSpec& spec);

std::string kernel_name(const GemmSpec& spec);

// A valid spec's layouts and buffers.
struct GemmPlan {
  GemmSpec spec;
  const Target* target;
  MainLoopPlan loop;
};

// The family's one test of validity: a spec that cannot be built is a ValueError that says why.
GemmPlan plan_gemm(const GemmSpec& spec, const Target& target);

ir::KernelDef build_gemm(const GemmPlan& plan);

}  // namespace rocke
