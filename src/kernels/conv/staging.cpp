#include "kernels/conv/staging.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/views.h"
#include "kernels/conv/phases.h"
#include "kernels/elementwise/copy.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

// Whether a row of the window is better taken as one tap with many channels.
bool folds_taps(const ConvProblem& problem) {
  const PatchAxis& last = problem.patches.axes.back();
  return problem.phased.empty() && problem.groups() == 1 && problem.channels() < 8 &&
         last.taps > 1 && last.dilation == 1 && last.pad >= 0;
}

// Copies x and w with zeros around them, so that a row of a window is whole runs of 16 bytes.
void fold_taps(Planner& planner, Staged& problem) {
  TensorArg& x = problem.patches.x;
  PatchAxis& last = problem.patches.axes.back();
  const int64_t channels =
      round_up<int64_t>(problem.channels(), 8 / std::gcd<int64_t>(last.stride, 8));
  // Elements past the row are left out by both sides, lest a NaN there meet a zero. In the gradient
  // they only make columns that are thrown away.
  const int64_t taps =
      problem.of_weights() ? round_up(last.taps, 8 / std::gcd<int64_t>(channels, 8)) : last.taps;
  const auto padded = [&](const TensorArg& tensor, int64_t length, int64_t first) {
    Extents shape = tensor.shape;
    shape.back() = channels;
    shape.end()[-2] = length;
    TensorArg made = planner.workspace(tensor.dtype, shape);
    const int64_t count = std::clamp<int64_t>(length - first, 0, tensor.size(-2));
    const TensorArg inside = narrowed(narrowed(made, -2, first, count), -1, 0, tensor.size(-1));
    if (problem.of_weights() && &tensor == &problem.w) {
      problem.last_copy = {inside, tensor};
    } else {
      planner.zero(made);
      add_copy(planner, narrowed(tensor, -2, 0, count), inside);
    }
    made.shape.back() = taps * channels;
    return made;
  };
  x = narrowed(padded(x, round_up<int64_t>((last.out - 1) * last.stride + taps, 8), last.pad), -2,
               0, last.out, last.stride);
  problem.w = narrowed(
      padded(problem.w, problem.of_weights() ? taps : round_up<int64_t>(taps, 8), 0), -2, 0, 1);
  last = {last.out};
  problem.folded = true;
}

// Whether each element of x is in one window at most, as in a patch embedding, and x would need a
// copy or narrow accesses as it is.
bool has_separate_windows(const ConvProblem& problem) {
  const Patches& patches = problem.patches;
  for (int i = 0; i < std::ssize(patches.axes); ++i) {
    const PatchAxis& axis = patches.axes[i];
    if (axis.pad != 0 || axis.dilation != 1 || (axis.out > 1 && axis.stride < axis.taps) ||
        (axis.out - 1) * axis.stride + axis.taps > patches.x.size(i + 1))
      return false;
  }
  return problem.pass == ConvPass::Forward && problem.phased.empty() && problem.groups() == 1 &&
         patches.taps() > 1 && (problem.channels() % 8 != 0 || patches.x.stride(-1) != 1);
}

// Makes each window one pixel of many channels, in the order that x has them in memory. A w in the
// same order needs no copy. With `padded`, the rows of both start on 16 bytes.
void join_windows(Planner& planner, Staged& problem, bool padded) {
  const auto rank = static_cast<int>(problem.patches.axes.size());
  const int64_t columns = problem.channels() * problem.patches.taps();
  TensorArg x = problem.patches.x;
  const bool channels_first = x.stride(-1) != 1;
  for (int i = 0; i < rank; ++i) {
    PatchAxis& axis = problem.patches.axes[i];
    x.shape.insert(x.shape.end() - 1, axis.taps);
    x.strides.insert(x.strides.end() - 1, x.stride(i + 1));
    x.shape[i + 1] = axis.out;
    x.strides[i + 1] *= axis.stride;
    axis = {axis.out};
  }
  // `windows` has `outer` axes before the taps.
  const auto joined = [&](TensorArg windows, int outer) {
    for (int i = 0; channels_first && i < rank; ++i) windows = with_axis_last(windows, outer);
    Extents shape(windows.shape.begin(), windows.shape.begin() + outer);
    shape.push_back(padded ? round_up<int64_t>(columns, 8) : columns);
    if (shape.back() == columns)
      return TensorArg::dense(windows.dtype, shape, densified(planner, windows).address);
    const TensorArg rows = planner.workspace(windows.dtype, shape);
    TensorArg copy = TensorArg::dense(windows.dtype, windows.shape, rows.address);
    std::copy_n(rows.strides.begin(), outer, copy.strides.begin());
    add_copy(planner, windows, copy);
    return narrowed(rows, -1, 0, columns);
  };
  problem.patches.x = joined(x, rank + 1);
  problem.w = joined(problem.w, 2);
  for (int i = 0; i < rank; ++i) problem.w = with_axis(problem.w, 2);
  problem.folded = padded && columns % 8 != 0;
}

// A copy whose pixels start on 16 bytes.
TensorArg with_aligned_pixels(Planner& planner, const TensorArg& y) {
  Extents shape = y.shape;
  shape.back() = round_up<int64_t>(shape.back(), 8);
  const TensorArg copy = narrowed(planner.workspace(y.dtype, shape), -1, 0, y.size(-1));
  add_copy(planner, y, copy);
  return copy;
}

// The corners of the box in which windows start, measured from those of the image.
std::array<int64_t, 2> corners(const PatchAxis& axis, int64_t in) {
  return {-axis.pad, (axis.out - 1) * axis.stride - axis.pad + 1 - in};
}

}  // namespace

Staged staged(Planner& planner, const ConvProblem& given, bool by_tma, bool whole_panels) {
  Staged problem{given};
  if (!problem.phased.empty() && (by_tma ? whole_panels && problem.filters() % 16 == 0
                                         : problem.phases() == 1 && problem.filters() % 8 == 0)) {
    TensorArg stored = problem.w;
    std::swap(stored.shape[1], stored.shape.back());
    std::swap(stored.strides[1], stored.strides.back());
    problem.w_by_columns = is_dense(stored);
  }
  if (has_separate_windows(problem))
    join_windows(planner, problem, by_tma);
  else if (by_tma && folds_taps(problem))
    fold_taps(planner, problem);
  else if (!problem.of_weights() && !problem.w_by_columns)
    problem.w = densified(planner, problem.w);
  problem.patches.x = with_contiguous_channels(planner, problem.patches.x);
  if (problem.patches.axes.size() == 1)  // TMA wants a second
    static_cast<ConvProblem&>(problem) = problem.with_unit_axis(0);
  if (problem.of_weights() && by_tma && problem.groups() == 1 && !fits_tma(problem.y, -1))
    problem.y = with_aligned_pixels(planner, problem.y);
  if (problem.of_weights() && !pixel_pitch(problem.y)) problem.y = densified(planner, problem.y);
  problem.widths = {width_of(problem.patches.x, problem.channels()),
                    problem.of_weights() ? width_of(problem.y, problem.filters())
                                         : static_cast<int>(std::gcd<int64_t>(
                                               problem.channels() * problem.patches.taps(), 8))};
  return problem;
}

std::optional<ConvProblem> in_one_launch(const ConvProblem& gradient, bool by_tma,
                                         const Target& target) {
  std::optional<ConvProblem> all = phases_together(gradient);
  if (!all || all->phases() > 1) return all;
  // A single phase gains only by reading w where it is, and loses the folding of its taps.
  const bool gains =
      by_tma ? all->channels() >= 8 : all->patches.taps() == 1 && target.has(Feature::LdsMatrices);
  return gains ? all : std::nullopt;
}

int width_of(const TensorArg& tensor, int64_t group) {
  return static_cast<int>(
      std::gcd<int64_t>(run_width(tensor, kChunkBytes / bytes(tensor.dtype)), group));
}

bool is_plain(const ConvProblem& problem) {
  // Phases of one tap each need not all read the same pixel.
  for (const PatchAxis& axis : problem.phased)
    if (axis.pad != 0) return false;
  return problem.patches.is_plain() && pixel_pitch(problem.patches.x);
}

std::string_view tma_obstacle(const Staged& problem) {
  const Patches& patches = problem.patches;
  if (!fits_tma(patches.x, -1) ||
      (problem.channels() % 8 != 0 && (!problem.folded || patches.pixels() == 1)) ||
      (problem.of_weights() &&
       ((problem.groups() > 1 && problem.filters() % 8 != 0) || !fits_tma(problem.y, -1) ||
        pixel_pitch(problem.y).value_or(1) % 8 != 0)))
    return "TMA needs channels in whole runs of 16 bytes";
  if (is_plain(problem)) return "";
  // Some drivers encode the im2col map of a smaller tensor so that copies may fault.
  if (patches.x.elements() < 65536) return "x is too small for TMA to gather from";
  if (patches.axes.size() > 2) return "TMA gathers windows of one or two axes";
  if (problem.groups() > 1 && problem.channels() % kPanelChannels != 0 && !problem.of_weights())
    return "TMA would read into the next group";
  for (size_t i = 0; i < patches.axes.size(); ++i) {
    const PatchAxis& axis = patches.axes[i];
    const auto [low, high] = corners(axis, patches.x.shape[i + 1]);
    if (axis.stride > 8 || (axis.taps - 1) * axis.dilation > (problem.phases() > 1 ? 254 : 255) ||
        std::max(std::abs(low), std::abs(high)) > 127)
      return "the stride, padding or window is too large for TMA";
  }
  return "";
}

WindowedTensor with_windows(const Patches& patches) {
  WindowedTensor x{patches.x};
  for (const int axis : {1, 0}) {
    const auto [low, high] = corners(patches.axes[axis], patches.x.size(axis + 1));
    x.windows.push_back({static_cast<int>(low), static_cast<int>(high),
                         static_cast<uint32_t>(patches.axes[axis].stride)});
  }
  return x;
}

int64_t taps_of_w(const ConvProblem& problem) {
  return problem.w.elements() / (problem.groups() * problem.filters() * problem.channels());
}

Cover::Cover(const ConvProblem& problem, const GemmConfig& config) {
  const auto [m, n, k] = config.tile;
  const bool by_tma = config.pipeline.engine == CopyEngine::Tma;
  const int64_t pixels = problem.patches.pixels();
  const int64_t unit = !by_tma ? 1 : problem.of_weights() ? kPanelChannels : k;
  blocks = ceil_div(problem.channels(), unit);
  const int64_t columns = blocks * unit * taps_of_w(problem);
  batches = problem.groups() * problem.phases();
  extents = problem.of_weights() ? std::array{problem.filters(), columns}
                                 : std::array{pixels, problem.filters()};
  tiles = round_up<int64_t>(ceil_div<int64_t>(extents[0], m), config.pipeline.cluster) *
          ceil_div<int64_t>(extents[1], n);
  steps = ceil_div(problem.of_weights() ? pixels : columns, k * problem.phases());
}

int64_t Cover::parts_within(int64_t workgroups) const {
  constexpr int64_t kFewestSteps = 4;
  const int64_t most = std::max<int64_t>(workgroups / (tiles * batches), 1);
  return ceil_div(steps, std::max(ceil_div(steps, most), kFewestSteps));
}

}  // namespace rocke
