#include "kernels/conv/phases.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

constexpr int kMostPhases = 4096;

// From dy to dx, with no axes yet.
ConvProblem exchanged(const ConvProblem& gradient) {
  std::vector<int> order(gradient.w.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[1], order.back());
  return {{}, {gradient.y, {}}, permuted(gradient.w, order), gradient.patches.x};
}

}  // namespace

std::vector<ConvProblem> phases_of(const ConvProblem& gradient) {
  std::vector<ConvProblem> phases = {exchanged(gradient)};
  for (int i = 0; i < std::ssize(gradient.patches.axes); ++i) {
    const PatchAxis& axis = gradient.patches.axes[i];
    const int64_t in = gradient.patches.x.size(i + 1);
    const int64_t period = axis.stride / std::gcd(axis.stride, axis.dilation);
    const int64_t dilation = period * axis.dilation / axis.stride;
    std::vector<ConvProblem> finer;
    for (int64_t tap = 0; tap < std::min(period, axis.taps); ++tap) {
      const int64_t taps = ceil_div(axis.taps - tap, period);
      const int64_t reach = (tap + (taps - 1) * period) * axis.dilation - axis.pad;
      const int64_t first = (reach % axis.stride + axis.stride) % axis.stride;
      if (first >= in) continue;
      for (ConvProblem phase : phases) {
        phase.y = narrowed(phase.y, i + 1, first, ceil_div(in - first, axis.stride), axis.stride);
        phase.w = narrowed(phase.w, i + 2, tap + (taps - 1) * period, taps, -period);
        phase.patches.axes.push_back(
            {phase.y.size(i + 1), taps, 1, dilation, (reach - first) / axis.stride});
        finer.push_back(std::move(phase));
      }
      if (finer.size() > kMostPhases)
        fail("its strides and window make more than {} phases.", kMostPhases);
    }
    phases = std::move(finer);
  }
  return phases;
}

std::vector<ConvProblem> prepared_phases(Planner& planner, ConvProblem gradient) {
  gradient.y = with_contiguous_channels(planner, gradient.y);
  std::vector<ConvProblem> phases = phases_of(gradient);
  int64_t reached = 0;
  for (const ConvProblem& phase : phases) reached += phase.y.elements();
  if (reached < gradient.patches.x.elements()) add_clear(planner, gradient.patches.x);
  return phases;
}

std::optional<ConvProblem> phases_together(const ConvProblem& gradient) {
  ConvProblem all = exchanged(gradient);
  for (const PatchAxis& axis : gradient.patches.axes) {
    all.phased.push_back(axis);
    if ((axis.stride > 1 && axis.dilation > 1) || all.phases() > kMostPhases) return std::nullopt;
    // Tap j of a phase reads dy at its own pixel plus ceil((pad - phase) / stride) - j dilation.
    int64_t lowest = INT64_MAX;
    for (int64_t phase = 0; phase < std::min(axis.stride, axis.taps); ++phase)
      lowest = std::min(lowest, ceil_div(axis.pad - phase, axis.stride) -
                                    (ceil_div(axis.taps - phase, axis.stride) - 1) * axis.dilation);
    const int64_t in = all.y.size(static_cast<int>(all.phased.size()));
    all.patches.axes.push_back(
        {ceil_div(in, axis.stride), ceil_div(axis.taps, axis.stride), 1, axis.dilation, -lowest});
  }
  if (all.w.elements() * bytes(all.w.dtype) > INT32_MAX) return std::nullopt;
  return all;
}

ConvProblem with_wider_tiles(const ConvProblem& problem) {
  if (problem.pass == ConvPass::Forward || problem.groups() != 1) return problem;
  const std::vector<PatchAxis>& axes = problem.patches.axes;
  if (problem.pass == ConvPass::Data) {
    // Where windows lie side by side, a row of one is a single pixel with more channels.
    const PatchAxis& last = axes.back();
    ConvProblem joined = problem;
    for (TensorArg* tensor : {&joined.patches.x, &joined.w}) {
      if (problem.channels() >= 64 || last.taps != last.stride || last.dilation != 1 ||
          last.pad != 0 || problem.patches.x.size(-2) != last.out * last.stride ||
          tensor->stride(-1) != 1 || tensor->stride(-2) != problem.channels())
        return problem;
      *tensor = narrowed(*tensor, -2, 0, tensor->size(-2) / last.taps, last.taps);
      tensor->shape.back() *= last.taps;
    }
    joined.patches.axes.back() = {last.out};
    return joined;
  }
  // With few filters, the windows are better taken from dy, so that x is read once.
  if (problem.filters() >= 8 || problem.channels() < 32 ||
      std::ranges::any_of(axes, [](const PatchAxis& axis) { return axis.stride > 1; }))
    return problem;
  ConvProblem turned = exchanged(problem);
  turned.pass = ConvPass::Weights;
  for (int i = 0; i < std::ssize(axes); ++i) {
    const PatchAxis& axis = axes[i];
    turned.w = narrowed(turned.w, i + 2, axis.taps - 1, axis.taps, -1);
    turned.patches.axes.push_back({turned.y.size(i + 1), axis.taps, 1, axis.dilation,
                                   (axis.taps - 1) * axis.dilation - axis.pad});
  }
  return turned;
}

std::vector<Candidate> over_phases(
    std::span<const ConvProblem> phases,
    const std::function<std::vector<Candidate>(const ConvProblem&)>& of) {
  if (phases.empty()) return {};
  std::vector<Candidate> all = of(phases[0]);
  for (const ConvProblem& phase : phases.subspan(1)) {
    const std::vector<Candidate> own = of(phase);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].work.insert(all[i].work.end(), own.at(i).work.begin(), own[i].work.end());
      if (all[i].obstacle.empty()) all[i].obstacle = own[i].obstacle;
    }
  }
  return all;
}

}  // namespace rocke
