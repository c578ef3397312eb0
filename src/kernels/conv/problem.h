// One pass of a convolution, and the families that compute it.
#pragma once

#include "kernels/conv/epilogue.h"
#include "kernels/conv/patches.h"
#include "kernels/gemm/config.h"
#include "kernels/operation.h"

namespace rocke {

// Which tensor is the result: y, x or w.
enum class ConvPass : uint8_t { Forward, Data, Weights };

struct ConvProblem : ConvFusions {
  Patches patches;
  TensorArg w;  // [groups, filters of a group, taps..., channels of a group]
  TensorArg y;  // [batch, out..., filters]
  ConvPass pass = ConvPass::Forward;
  // If it is a data gradient that is restated (see phases.h): the axes of its convolution.
  std::vector<PatchAxis> phased = {};

  bool of_weights() const { return pass == ConvPass::Weights; }
  // Of x and y: the one that windows are read from, and the other.
  const TensorArg& input() const { return pass == ConvPass::Data ? y : patches.x; }
  const TensorArg& opposite() const { return pass == ConvPass::Data ? patches.x : y; }
  int64_t groups() const { return w.size(0); }
  int64_t filters() const { return w.size(1); }
  int64_t channels() const { return w.size(-1); }
  int64_t phases() const;
  double size_in_bytes() const {
    return patches.x.size_in_bytes() + w.size_in_bytes() + y.size_in_bytes() * (residual ? 2 : 1);
  }
  double multiply_adds() const {
    return static_cast<double>(patches.pixels()) * static_cast<double>(w.elements());
  }
  // The same with one more spatial axis, of one element, which becomes spatial axis `axis`.
  ConvProblem with_unit_axis(int axis) const;
};

// What `config=` chooses. A number that is zero is left to the kernel.
struct ConvConfig {
  enum class Kernel : uint8_t { Implicit, Depthwise, Grouped, Gemm, Stem };

  GemmConfig loop;
  int split_k = 0;
  std::optional<int> pixels;  // chooses the direct kernel
  Kernel kernel = Kernel::Implicit;
  int width = 0, columns = 0, strips = 0, ahead = 0;  // see depthwise.h
  int halo = 0, occupancy = 0;                        // see grouped.h
  int rows = 0;                                       // see stem.cpp
  std::vector<std::string_view> named = {};           // the settings that its text gave

  // Refuses a setting of another kernel than the chosen one.
  void check() const;
};

std::vector<Setting> settings_of(ConvConfig& config);
Setting pass_setting(ConvPass& pass);
// "", "_data_grad" or "_weight_grad", for a kernel's name.
std::string_view suffix_of(ConvPass pass);

// On the matrix units, as a product with the matrix of patches.
const Family& conv_implicit_family();
std::vector<Candidate> implicit_candidates(const ConvProblem& problem, const Machine& machine);
void add_implicit(Planner& planner, const ConvProblem& problem, const ConvConfig& config);

// For groups of one channel: a thread slides down a few columns, with its weights in registers.
const Family& conv_depthwise_family();
std::vector<Candidate> depthwise_candidates(const ConvProblem& problem, const Machine& machine);
void add_depthwise(Planner& planner, const ConvProblem& problem, const ConvConfig& config);

// For groups of 4 to 32 channels: the matrix units read each tap from one tile of x in LDS.
const Family& conv_grouped_family();
std::vector<Candidate> grouped_candidates(const ConvProblem& problem, const Machine& machine);
void add_grouped(Planner& planner, const ConvProblem& problem, const ConvConfig& config);

// For up to 4 channels: the matrix units read each tap from one tile of x in LDS. Only forward.
const Family& conv_stem_family();
std::vector<Candidate> stem_candidates(const ConvProblem& problem, const Machine& machine);
void add_stem(Planner& planner, const ConvProblem& problem, const ConvConfig& config);

// A thread for a few results. It takes every problem.
const Family& conv_direct_family();
std::vector<Candidate> direct_candidates(const ConvProblem& problem, const Machine& machine);
void add_direct(Planner& planner, const ConvProblem& problem, int pixels_each);

// `result` becomes the sum of dense f32 `parts` over their first axis, through the epilogue.
const Family& conv_finish_family();
Work finish_work(double parts, const TensorArg& result);
void add_finish(Planner& planner, const ConvProblem& problem, const TensorArg& parts,
                const TensorArg& result);

}  // namespace rocke
