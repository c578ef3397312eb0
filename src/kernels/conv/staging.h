// What the implicit kernel's candidates and its launch both work out: the copies that a problem
// needs first, whether TMA can gather from it, and how tiles cover it.
#pragma once

#include "kernels/conv/implicit.h"

namespace rocke {

// A problem whose tensors the kernel can take.
struct Staged : ConvProblem {
  bool folded = false;
  bool w_by_columns = false;  // a data gradient reads w where it is, contiguous along n
  std::optional<std::array<TensorArg, 2>> last_copy = {};
  std::array<int, 2> widths{};  // of an access to x, and to the other operand

  bool moves_runs() const {
    return widths[0] == 8 && !patches.form().far && (!of_weights() || widths[1] == 8);
  }
};

// Makes the copies that the kernel needs. `whole_panels` says that its tile is such along n.
Staged staged(Planner& planner, const ConvProblem& given, bool by_tma, bool whole_panels);

// A data gradient as the one problem that this kernel runs, if it is better as that.
std::optional<ConvProblem> in_one_launch(const ConvProblem& gradient, bool by_tma,
                                         const Target& target);

// The elements of one access, within groups of that many channels.
int width_of(const TensorArg& tensor, int64_t group);
// Whether its patches are a strided matrix.
bool is_plain(const ConvProblem& problem);
// Those of all phases.
int64_t taps_of_w(const ConvProblem& problem);

// Why TMA cannot load its operands, or nothing.
std::string_view tma_obstacle(const Staged& problem);
WindowedTensor with_windows(const Patches& patches);

// How a configuration covers a problem, before any split.
struct Cover {
  Cover(const ConvProblem& problem, const GemmConfig& config);

  // The most parts that take no more than these workgroups, and leave none of them idle.
  int64_t parts_within(int64_t workgroups) const;

  std::array<int64_t, 2> extents{};
  int64_t tiles, batches, blocks, steps;  // steps: of an average phase
};

}  // namespace rocke
