// The configurations of convolution on the main loop, and its launch.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/common/memo.h"
#include "kernels/common/views.h"
#include "kernels/conv/implicit.h"
#include "kernels/conv/phases.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

struct Row {
  std::array<int, 3> tile;
  std::array<int, 2> waves;
  double efficiency;  // the share of the matrix units' peak that its loop is taken to reach
  int overlap;        // workgroups that fit on a compute unit, and hide each other's ends
  bool needs_runs;    // it has no registers for narrow or far accesses
};

struct Table {
  GemmConfig common;
  std::vector<Row> rows;

  bool by_tma() const { return common.pipeline.engine == CopyEngine::Tma; }
  bool by_wgmma() const { return common.pipeline.schedule == Schedule::Specialized; }
};

std::vector<Table> tables_of(const Target& target) {
  const auto with_small = [](std::vector<Row> rows) {
    rows.insert(rows.end(), {{{64, 160, 32}, {2, 2}, 0.34, 2, true},
                             {{64, 96, 32}, {2, 2}, 0.30, 2, true},
                             {{64, 64, 32}, {2, 2}, 0.25, 2, false},
                             {{128, 32, 32}, {4, 1}, 0.20, 2, false},
                             {{32, 32, 64}, {2, 2}, 0.12, 4, false}});
    return rows;
  };
  const Row oblong = {{128, 64, 32}, {2, 2}, 0.35, 2, true};
  const std::vector<Row> four_waves = with_small({{{128, 128, 32}, {2, 2}, 0.45, 2, true}, oblong});
  if (target.has(Feature::MfmaDoubleDepth) && target.has(Feature::DirectToLds16))
    return {{{.atom = {16, 16, 32},
              .pipeline = {.engine = CopyEngine::Direct},
              .store = StorePath::Direct,
              .min_waves = 2},
             with_small({{{128, 128, 64}, {2, 2}, 0.6, 2, true},
                         {{128, 64, 64}, {2, 2}, 0.45, 2, true}})}};
  if (target.has(Feature::Mfma))
    return {{{.atom = {16, 16, 16}, .store = StorePath::Direct, .min_waves = 2}, four_waves}};
  if (target.has(Feature::WmmaRepeated))
    return {
        {{.atom = {16, 16, 16}}, with_small({{{128, 128, 32}, {4, 2}, 0.45, 2, true}, oblong})}};
  if (target.has(Feature::WmmaHalved))
    return {{{.atom = {16, 16, 16}, .store = StorePath::Direct}, four_waves}};
  if (!target.has(Feature::Wgmma)) return {};
  return {{{.pipeline = {Schedule::Specialized, CopyEngine::Tma}, .persistent = true},
           {{{128, 256, 64}, {2, 1}, 0.99, 1, true},
            {{256, 128, 64}, {2, 1}, 0.97, 1, true},
            {{192, 192, 64}, {3, 1}, 0.99, 1, true},
            {{128, 192, 64}, {2, 1}, 0.98, 1, true},
            {{192, 128, 64}, {3, 1}, 0.99, 1, true},
            {{128, 160, 64}, {2, 1}, 0.96, 1, true},
            {{128, 128, 64}, {2, 1}, 0.96, 1, true},
            {{64, 256, 64}, {1, 1}, 0.93, 1, true},
            {{64, 192, 64}, {1, 1}, 0.93, 1, true},
            {{64, 160, 64}, {1, 1}, 0.82, 1, true},
            {{256, 64, 64}, {2, 1}, 0.76, 1, true},
            {{128, 64, 64}, {1, 1}, 0.64, 2, true},
            {{64, 128, 64}, {1, 1}, 0.74, 2, true},
            {{64, 64, 64}, {1, 1}, 0.56, 2, true},
            {{128, 32, 64}, {1, 1}, 0.38, 2, true},
            {{128, 16, 64}, {1, 1}, 0.20, 2, true},
            {{128, 8, 64}, {1, 1}, 0.10, 2, true}}},
          // For the matrices of single taps whose rows do not fill TMA's.
          {{.pipeline = {Schedule::Specialized, CopyEngine::Async}, .persistent = true},
           {{{128, 256, 64}, {2, 1}, 0.85, 1, true},
            {{128, 192, 64}, {2, 1}, 0.83, 1, true},
            {{128, 128, 64}, {2, 1}, 0.80, 1, true},
            {{64, 192, 64}, {1, 1}, 0.70, 2, true},
            {{128, 64, 64}, {1, 1}, 0.58, 2, true},
            {{64, 128, 64}, {1, 1}, 0.66, 2, true},
            {{64, 64, 64}, {1, 1}, 0.52, 2, true}}},
          {{.atom = {16, 8, 16}}, four_waves}};
}

GemmConfig config_of(const Table& table, const Row& row, const Target& target) {
  GemmConfig config = table.common;
  config.tile = row.tile;
  config.waves = row.waves;
  config.order.dies = target.dies;
  if (!table.by_wgmma()) return config;
  // As many stages as fit beside the buffers that the result leaves through.
  const auto [m, n, k] = row.tile;
  const int spare = target.lds_bytes / row.overlap - 1024 - 2 * m * 128;
  config.atom = {64, n, 16};
  config.pipeline.stages = std::min(spare / ((m + n) * k * 2), 8);
  // Their registers must be shared too.
  if (!table.by_tma() && row.overlap > 1) config.min_waves = 2 * row.overlap;
  config.store = n % kPanelChannels == 0 ? StorePath::Tma : StorePath::Direct;
  return config;
}

int width_of(const TensorArg& tensor, int64_t group) {
  return static_cast<int>(
      std::gcd<int64_t>(run_width(tensor, kChunkBytes / bytes(tensor.dtype)), group));
}

// Whether a row of the window is better taken as one tap with many channels.
bool folds_taps(const ConvProblem& problem) {
  const PatchAxis& last = problem.patches.axes.back();
  return problem.phased.empty() && problem.groups() == 1 && problem.channels() < 8 &&
         last.taps > 1 && last.dilation == 1 && last.pad >= 0;
}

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

// A copy whose pixels start on 16 bytes.
TensorArg with_aligned_pixels(Planner& planner, const TensorArg& y) {
  Extents shape = y.shape;
  shape.back() = round_up<int64_t>(shape.back(), 8);
  const TensorArg copy = narrowed(planner.workspace(y.dtype, shape), -1, 0, y.size(-1));
  add_copy(planner, y, copy);
  return copy;
}

// Makes the copies that the kernel needs. `whole_panels` says that its tile is such along n.
Staged staged(Planner& planner, const ConvProblem& given, bool by_tma, bool whole_panels) {
  Staged problem{given};
  if (!problem.phased.empty() && (by_tma ? whole_panels && problem.filters() % 16 == 0
                                         : problem.phases() == 1 && problem.filters() % 8 == 0)) {
    TensorArg stored = problem.w;
    std::swap(stored.shape[1], stored.shape.back());
    std::swap(stored.strides[1], stored.strides.back());
    problem.w_by_columns = is_dense(stored);
  }
  if (by_tma && folds_taps(problem))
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

// A data gradient as the one problem that this kernel runs, if it is better as that.
std::optional<ConvProblem> in_one_launch(const ConvProblem& gradient, bool by_tma,
                                         const Target& target) {
  std::optional<ConvProblem> all = phases_together(gradient);
  if (!all || all->phases() > 1) return all;
  // A single phase gains only by reading w where it is, and loses the folding of its taps.
  const bool gains =
      by_tma ? all->channels() >= 8 : all->patches.taps() == 1 && target.has(Feature::LdsMatrices);
  return gains ? all : std::nullopt;
}

// The corners of the box in which windows start, measured from those of the image.
std::array<int64_t, 2> corners(const PatchAxis& axis, int64_t in) {
  return {-axis.pad, (axis.out - 1) * axis.stride - axis.pad + 1 - in};
}

bool is_plain(const ConvProblem& problem) {
  // Phases of one tap each need not all read the same pixel.
  for (const PatchAxis& axis : problem.phased)
    if (axis.pad != 0) return false;
  return problem.patches.is_plain() && pixel_pitch(problem.patches.x);
}

// Whether it is a product of plain matrices, one of which has rows that end within a copy by TMA.
bool is_narrow_product(const ConvProblem& problem) {
  const int64_t sizes = problem.channels() | problem.filters();
  return is_plain(problem) && sizes % kPanelChannels != 0 && sizes % 8 == 0;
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

// How a configuration covers a problem, before any split.
struct Cover {
  Cover(const ConvProblem& problem, const GemmConfig& config) {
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

  // The most parts that take no more than these workgroups, and leave none of them idle.
  int64_t parts_within(int64_t workgroups) const {
    constexpr int64_t kFewestSteps = 4;
    const int64_t most = std::max<int64_t>(workgroups / (tiles * batches), 1);
    return ceil_div(steps, std::max(ceil_div(steps, most), kFewestSteps));
  }

  std::array<int64_t, 2> extents{};
  int64_t tiles, batches, blocks, steps;  // steps: of an average phase
};

// What a step's copies by TMA take, in bytes at the rate of L2. The factors are measured on an
// H200.
double tma_bytes(const Staged& problem, const GemmConfig& config, const Cover& cover) {
  constexpr double kRow = 128, kOutside = 3.5 * kRow, kFolded = 1.5 * kRow, kShort = 3.5 * kRow,
                   kOffSector = 8 * kRow;
  double total = 0;
  for (const int side : {0, 1}) {
    const double size = config.tile[side];
    const auto extent = static_cast<double>(cover.extents[side]);
    const double inside = extent / std::ceil(extent / size);
    // Workgroups that ask for the same rows at once share some of the cost.
    const double sharers =
        std::ceil(static_cast<double>(cover.extents[1 - side]) / config.tile[1 - side]);
    total += size * kRow * (0.84 + 0.4 / sharers) + (size - inside) * kOutside;
    const bool of_y = problem.of_weights() && side == 0;
    const int64_t channels = of_y ? problem.filters() : problem.channels();
    const double ends = problem.of_weights() ? size : inside;  // of rows, were each in one copy
    if (problem.folded && !of_y)
      total += ends * kFolded;
    else if (channels % kPanelChannels != 0)
      total += ends * (channels % 16 == 0 ? kShort : kOffSector) /
               static_cast<double>(ceil_div<int64_t>(channels, kPanelChannels));
  }
  return total;
}

std::vector<Work> work_of(const Staged& problem, const GemmConfig& config, const Row& row,
                          const Cover& cover, int64_t parts, const Target& target) {
  const auto [m, n, k] = config.tile;
  const TensorArg& result = problem.of_weights() ? problem.w : problem.y;
  const double stored = 1.0 * m * n * (parts > 1 ? 4 : bytes(result.dtype));
  Work work{.bytes = problem.size_in_bytes(),
            .workgroups = static_cast<double>(cover.tiles * cover.batches * parts),
            .occupancy = 1.0 * row.overlap,
            .steps = static_cast<double>(ceil_div(cover.steps, parts)),
            .step = {.products = 1.0 * m * n * k, .bytes = 2.0 * (m + n) * k},
            .efficiency = row.efficiency,
            .round_trips = 1.4,
            .stored = 2 * stored / row.overlap};
  if (config.pipeline.schedule == Schedule::Specialized) {
    const bool tma = config.pipeline.engine == CopyEngine::Tma;
    const bool overlaps =
        config.store == StorePath::Tma && problem.phases() == 1 && (tma || !problem.of_weights());
    work.step.bytes = tma ? tma_bytes(problem, config, cover) : 1.4 * work.step.bytes;
    work.stages = config.pipeline.stages;
    work.round_trips = 0.3;
    work.stored *= overlaps ? 1.2 : problem.phases() > 1 ? 1.9 : 2.5;
  } else if (target.has(Feature::Ptx)) {
    // Under mma.sync, the products and the instructions that find and copy the operands take turns.
    const int of_x = problem.of_weights() ? n : m;
    const double accesses =
        1.0 * of_x * k / problem.widths[0] + 1.0 * (m + n - of_x) * k / problem.widths[1];
    work.step = {.operations = 44 * accesses + 1.5 * (m + n) * k + 0.115 * m * n * k};
    work.occupancy = m * n > 8192 ? 2 : m * n > 4096 ? 3 : 4;
    work.stages = 2;
    work.stored = 2 * stored;
  } else if (!problem.moves_runs()) {
    work.efficiency /= 3;
  }
  if (parts == 1) return {work};
  return {work, finish_work(static_cast<double>(parts), result)};
}

// With `splits`, also those that cut k into parts to fill the GPU once, twice or three times.
std::vector<Candidate> table_candidates(const ConvProblem& given, const Table& table,
                                        const Machine& machine, bool splits) {
  struct Variant {
    Staged problem;
    Work copies;
    std::string_view obstacle;
  };
  std::array<std::optional<Variant>, 2> variants;
  std::vector<Candidate> all;
  for (const Row& row : table.rows) {
    const bool ragged = row.tile[1] % kPanelChannels != 0;
    // Rows that run along n divide evenly among threads, or panels, only by 64.
    if (ragged && given.of_weights() && (table.by_tma() || row.tile[1] > kPanelChannels)) continue;
    std::optional<Variant>& seen =
        variants[ragged && table.by_tma() && !given.phased.empty() ? 1 : 0];
    if (!seen) {
      Planner scratch(machine, 0);
      const Staged problem = staged(scratch, given, table.by_tma(), !ragged);
      if (problem.last_copy) add_copy(scratch, (*problem.last_copy)[0], (*problem.last_copy)[1]);
      seen = {problem, scratch.work_of_copies(), table.by_tma() ? tma_obstacle(problem) : ""};
    }
    const std::string_view obstacle =
        !table.by_tma() && row.needs_runs && !seen->problem.moves_runs()
            ? "it needs near channels in runs of 16 bytes"
            : seen->obstacle;
    const GemmConfig config = config_of(table, row, machine.target);
    const Cover cover(seen->problem, config);
    int64_t last = 0;
    for (int rounds = 0; rounds <= (splits && obstacle.empty() ? 3 : 0); ++rounds) {
      const int64_t parts =
          cover.parts_within(int64_t{rounds} * machine.compute_units * row.overlap);
      if (parts == std::exchange(last, parts)) continue;
      // A weight gradient that names no split gets one.
      const int named = parts > 1 || given.of_weights() ? static_cast<int>(parts) : 0;
      all.push_back({Settings::of(ConvConfig{config, named}, 4),
                     work_of(seen->problem, config, row, cover, parts, machine.target),
                     std::string(obstacle)});
      all.back().work.push_back(seen->copies);
    }
  }
  return all;
}

MemoryForm pitched_form(int inner, int width, int64_t pitch, DType dtype) {
  return {inner, width, pitch * bytes(dtype) >= kNearStrideBytes};
}

// `result` has the parts as its first axis.
ImplicitSpec spec_of(const Staged& problem, const GemmConfig& config, const TensorArg& result) {
  const TensorArg& x = problem.patches.x;
  const bool gradient = problem.of_weights();
  const int inner = gradient ? 0 : 1;
  const int64_t length = problem.channels() * taps_of_w(problem);
  ImplicitSpec spec{config,
                    problem.patches.form(),
                    gradient,
                    is_plain(problem),
                    !problem.phased.empty(),
                    problem.phases() > 1};
  spec.x =
      pitched_form(inner, width_of(x, problem.channels()), pixel_pitch(x).value_or(0), x.dtype);
  if (!spec.plain) spec.x.far = spec.patches.far;
  const TensorArg& y = gradient ? problem.y : result;
  const MemoryForm of_y =
      pitched_form(inner, width_of(y, problem.filters()), pixel_pitch(y).value_or(0), DType::F32);
  const int64_t columns = problem.w_by_columns           ? problem.filters()
                          : spec.by_tma() || spec.phased ? problem.channels()
                                                         : length;
  const DType w_dtype = gradient ? result.dtype : x.dtype;
  const MemoryForm of_w = pitched_form(
      problem.w_by_columns ? 0 : 1,
      static_cast<int>(std::gcd<int64_t>(columns, kChunkBytes / bytes(w_dtype))), length, w_dtype);
  spec.other = gradient ? of_y : of_w;
  spec.result = gradient ? of_w : of_y;
  spec.epilogue = result.size(0) > 1 ? ConvEpilogue{DType::F32} : ConvEpilogue::of(problem, result);
  if (spec.stores_by_tma() && (spec.scatters || (gradient && !spec.by_tma()) ||
                               spec.result.width * bytes(result.dtype) != kChunkBytes))
    spec.config.store = spec.scatters ? StorePath::Shuffle : StorePath::Direct;
  return spec;
}

// The tensors that the loop moves are passed with the axes of gemm/formats.h, for their maps. The
// groups are the outer batch, and the taps of w or the parts of y the inner one.
NamedArguments arguments_of(const Staged& problem, const ImplicitSpec& spec, const Cover& cover,
                            const TensorArg& result) {
  const Patches& patches = problem.patches;
  const TensorArg& w = problem.w;
  const TensorArg y = spec.gradient ? problem.y : without_axis(narrowed(result, 0, 0, 1), 0);
  const int64_t parts = result.size(0), taps = taps_of_w(problem);
  const int64_t filters = problem.filters(), channels = problem.channels();
  const auto by_pixels = [&](const TensorArg& tensor, int64_t columns, int64_t copies) {
    const TensorArg matrix{tensor.address,
                           tensor.dtype,
                           {patches.pixels(), columns, problem.groups(), copies},
                           {pixel_pitch(tensor).value_or(0), 1, columns, tensor.elements()}};
    return spec.gradient ? transposed(matrix) : matrix;
  };
  const auto by_filters = [&](const TensorArg& tensor, int64_t groups, int64_t pitch) {
    return TensorArg{tensor.address,
                     tensor.dtype,
                     {filters, channels, groups, taps},
                     {pitch, 1, filters * pitch, pitch / taps}};
  };
  NamedArguments all = patches.arguments();
  all.set("channels", channels).set("filters", filters).set("w_taps", taps);
  all.set("groups", problem.groups()).set("blocks", cover.blocks).set("parts", parts);
  all.set("batches", cover.batches * parts).set("part_pitch", y.elements());
  all.set("x_pitch", pixel_pitch(patches.x).value_or(0));
  all.set("y_pitch", spec.scatters ? y.stride(0) : pixel_pitch(y).value_or(0));
  for (int i = 0; i < std::ssize(problem.phased); ++i)
    all.set(of_axis("period", i), problem.phased[i].stride)
        .set(of_axis("fewer", i), patches.axes[i].taps - 1)
        .set(of_axis("window", i), problem.phased[i].taps)
        .set(of_axis("shift", i), problem.phased[i].pad)
        .set(of_axis("y_extent", i), y.size(i + 1))
        .set(of_axis("y_stride", i), y.stride(i + 1));
  if (spec.gradient) {
    all.set("other", by_pixels(y, filters, 1));
    all.set("result", by_filters(result, parts * problem.groups(), channels * taps));
  } else {
    TensorArg rows = by_filters(w, problem.groups(), w.stride(1));
    if (problem.w_by_columns)
      rows.strides = {1, filters * taps, channels * filters * taps, filters};
    all.set("other", rows).set("result", by_pixels(y, filters, parts));
  }
  if (spec.plain)
    all.set("patches", by_pixels(patches.x, channels, 1));
  else if (spec.by_tma())
    all.set("patches", with_windows(patches));
  return all;
}

void add_product(Planner& planner, const ConvProblem& given, const ConvConfig& choice) {
  static Memo<MainLoopPlan, ImplicitSpec> plans;
  const Target& target = planner.machine.target;
  const GemmConfig& config = choice.loop;
  const bool by_tma = config.pipeline.engine == CopyEngine::Tma;
  if (given.patches.x.elements() == 0) fail("x is empty, which only the direct kernel takes.");
  const Staged problem = staged(planner, given, by_tma, config.tile[1] % kPanelChannels == 0);
  if (const std::string_view why = tma_obstacle(problem); by_tma && !why.empty()) fail("{}.", why);

  const Cover cover(problem, config);
  const int64_t parts = choice.split_k > 0 ? choice.split_k
                        : problem.of_weights()
                            ? cover.parts_within(int64_t{2} * planner.machine.compute_units)
                            : 1;
  const TensorArg& wanted = problem.of_weights() ? problem.w : problem.y;
  const bool in_place = parts == 1 && (problem.of_weights()   ? is_dense(wanted)
                                       : problem.phases() > 1 ? wanted.stride(-1) == 1
                                                              : pixel_pitch(wanted).has_value());
  TensorArg result = with_axis(wanted, 0);
  result.shape[0] = parts;
  if (!in_place) result = planner.workspace(parts > 1 ? DType::F32 : wanted.dtype, result.shape);
  const ImplicitSpec spec = spec_of(problem, config, result);
  const auto plan = plans.get(spec, target, [&] { return plan_implicit(spec, target); });

  NamedArguments arguments = arguments_of(problem, spec, cover, result);
  if (parts == 1) pass_addends(planner, problem, arguments);
  LaunchPlan launch = plan->launch(cover.tiles * cover.batches * parts);
  launch.arguments = implicit_signature(spec, *plan).pack(arguments);
  planner.add({&conv_implicit_family(), Settings::of(spec), std::move(launch), config.persistent});
  if (parts > 1)
    add_finish(planner, problem, result, wanted);
  else if (!in_place)
    add_copy(planner, without_axis(result, 0), wanted);
  if (problem.last_copy) add_copy(planner, (*problem.last_copy)[0], (*problem.last_copy)[1]);
}

}  // namespace

std::vector<Candidate> implicit_candidates(const ConvProblem& given, const Machine& machine) {
  const ConvProblem problem = with_wider_tiles(given);
  const bool of_data = problem.pass == ConvPass::Data;
  if (problem.input().dtype == DType::F32 || problem.input().elements() == 0) return {};
  std::vector<Candidate> all;
  for (const Table& table : tables_of(machine.target)) {
    if (table.by_wgmma() && !table.by_tma() && !is_narrow_product(problem)) continue;
    const std::optional<ConvProblem> one =
        of_data ? in_one_launch(problem, table.by_tma(), machine.target) : problem;
    const std::vector<ConvProblem> phases = one ? std::vector{*one} : phases_of(problem);
    for (Candidate& each : over_phases(phases, [&](const ConvProblem& phase) {
           return table_candidates(phase, table, machine, phases.size() == 1);
         }))
      all.push_back(std::move(each));
  }
  return all;
}

void add_implicit(Planner& planner, const ConvProblem& given, const ConvConfig& config) {
  const ConvProblem problem = with_wider_tiles(given);
  check_ranges(config.loop);
  check_range("split_k", config.split_k, 0, 1 << 16);
  if (problem.pass != ConvPass::Data) return add_product(planner, problem, config);
  if (const auto all = in_one_launch(problem, config.loop.pipeline.engine == CopyEngine::Tma,
                                     planner.machine.target))
    return add_product(planner, *all, config);
  for (const ConvProblem& phase : prepared_phases(planner, problem))
    add_product(planner, phase, config);
}

}  // namespace rocke
