// The configurations of convolution on the main loop, and its launch.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/common/memo.h"
#include "kernels/common/views.h"
#include "kernels/conv/implicit.h"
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
  int stages = 2;
};

struct Table {
  GemmConfig common;
  std::vector<Row> rows;
};

std::vector<Table> tables_of(const Target& target) {
  const std::vector<Row> four_waves = {{{128, 128, 32}, {2, 2}, 0.45, 2, true},
                                       {{128, 64, 32}, {2, 2}, 0.35, 2, true},
                                       {{64, 64, 32}, {2, 2}, 0.25, 2, false}};
  if (target.has(Feature::MfmaDoubleDepth) && target.has(Feature::DirectToLds16))
    return {{{.atom = {16, 16, 32},
              .pipeline = {.engine = CopyEngine::Direct},
              .store = StorePath::Direct,
              .min_waves = 2},
             {{{128, 128, 64}, {2, 2}, 0.6, 2, true},
              {{128, 64, 64}, {2, 2}, 0.45, 2, true},
              four_waves[2]}}};
  if (target.has(Feature::Mfma))
    return {{{.atom = {16, 16, 16}, .store = StorePath::Direct, .min_waves = 2}, four_waves}};
  if (target.has(Feature::WmmaRepeated))
    return {{{.atom = {16, 16, 16}},
             {{{128, 128, 32}, {4, 2}, 0.45, 2, true}, four_waves[1], four_waves[2]}}};
  if (target.has(Feature::WmmaHalved))
    return {{{.atom = {16, 16, 16}, .store = StorePath::Direct}, four_waves}};
  if (!target.has(Feature::Wgmma)) return {};
  return {{{.pipeline = {Schedule::Specialized, CopyEngine::Tma},
            .store = StorePath::Tma,
            .persistent = true},
           {{{128, 256, 64}, {2, 1}, 0.90, 1, true, 4},
            {{256, 128, 64}, {2, 1}, 0.84, 1, true, 3},
            {{128, 128, 64}, {2, 1}, 0.75, 1, true, 6},
            {{256, 64, 64}, {2, 1}, 0.60, 1, true, 4},
            {{128, 64, 64}, {1, 1}, 0.51, 2, true, 3},
            {{64, 128, 64}, {1, 1}, 0.54, 2, true, 4},
            {{64, 64, 64}, {1, 1}, 0.36, 2, true, 5}}},
          {{.atom = {16, 8, 16}}, four_waves}};
}

// The distance between pixels, if it is the same everywhere and the channels are contiguous.
std::optional<int64_t> pixel_pitch(const TensorArg& tensor) {
  std::vector<JointAxis> axes;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
    axes.push_back({tensor.size(axis), {tensor.stride(axis)}});
  axes = folded(std::move(axes));
  if (axes.size() > 1 || (tensor.size(-1) > 1 && tensor.stride(-1) != 1)) return std::nullopt;
  const int64_t pitch = axes.empty() ? tensor.size(-1) : axes[0].strides[0];
  return pitch >= tensor.size(-1) ? std::optional(pitch) : std::nullopt;
}

int width_of(const TensorArg& tensor, int64_t group) {
  return static_cast<int>(
      std::gcd<int64_t>(run_width(tensor, kChunkBytes / bytes(tensor.dtype)), group));
}

// Whether a row of the window is better taken as one tap with many channels.
bool folds_taps(const ConvProblem& problem) {
  const PatchAxis& last = problem.patches.axes.back();
  return !problem.gradient && problem.groups() == 1 && problem.channels() < 8 && last.taps > 1 &&
         last.dilation == 1;
}

// Copies x and w with zeros around them, so that a row of a window is whole runs of 16 bytes.
void fold_taps(Planner& planner, ConvProblem& problem) {
  TensorArg& x = problem.patches.x;
  PatchAxis& last = problem.patches.axes.back();
  const int64_t channels =
      round_up<int64_t>(problem.channels(), 8 / std::gcd<int64_t>(last.stride, 8));
  // Elements past the row are left out by both sides, lest a NaN there meet a zero.
  const int64_t taps = last.taps;
  const auto padded = [&](const TensorArg& tensor, int64_t length, int64_t first) {
    Extents shape = tensor.shape;
    shape.back() = channels;
    shape.end()[-2] = round_up<int64_t>(length, 8);
    TensorArg made = planner.workspace(tensor.dtype, shape);
    planner.zero(made);
    const int64_t count = std::clamp<int64_t>(length - first, 0, tensor.size(-2));
    add_copy(planner, narrowed(tensor, -2, 0, count),
             narrowed(narrowed(made, -2, first, count), -1, 0, tensor.size(-1)));
    made.shape.back() = taps * channels;
    return made;
  };
  x = narrowed(padded(x, (last.out - 1) * last.stride + taps, last.pad), -2, 0, last.out,
               last.stride);
  problem.w = narrowed(padded(problem.w, taps, 0), -2, 0, 1);
  last = {last.out};
}

// The corners of the box in which windows start, measured from those of the image.
std::array<int64_t, 2> corners(const PatchAxis& axis, int64_t in) {
  return {-axis.pad, (axis.out - 1) * axis.stride - axis.pad + 1 - in};
}

bool is_plain(const ConvProblem& problem) {
  return problem.patches.is_plain() && pixel_pitch(problem.patches.x);
}

// `folded` says that fold_taps has padded the channels.
std::string_view tma_obstacle(const ConvProblem& problem, bool folded) {
  const Patches& patches = problem.patches;
  if (!fits_tma(patches.x, -1) ||
      (problem.channels() % 8 != 0 && (!folded || patches.pixels() == 1)) ||
      (problem.gradient &&
       (width_of(problem.y, problem.filters()) != 8 || !fits_tma(problem.y, -1))))
    return "TMA needs channels in whole runs of 16 bytes";
  if (is_plain(problem)) return "";
  // Some drivers encode the im2col map of a smaller tensor so that copies may fault.
  if (patches.x.elements() < 65536) return "x is too small for TMA to gather from";
  if (patches.axes.size() > 2) return "TMA gathers windows of one or two axes";
  if (problem.groups() > 1 && problem.channels() % 64 != 0)
    return "TMA would read into the next group";
  for (size_t i = 0; i < patches.axes.size(); ++i) {
    const PatchAxis& axis = patches.axes[i];
    const auto [low, high] = corners(axis, patches.x.shape[i + 1]);
    if (axis.stride > 8 || (axis.taps - 1) * axis.dilation > 255 ||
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

// How a configuration covers a problem.
struct Cover {
  Cover(const ConvProblem& problem, const GemmConfig& config, int compute_units) {
    const auto [m, n, k] = config.tile;
    const int64_t apart = config.pipeline.engine == CopyEngine::Tma ? problem.patches.taps() : 1;
    const int64_t columns = problem.channels() * problem.patches.taps() / apart;
    const int64_t pixels = problem.patches.pixels();
    batches = problem.groups();
    if (!problem.gradient) {
      tiles = round_up<int64_t>(ceil_div<int64_t>(pixels, m), config.pipeline.cluster) *
              ceil_div<int64_t>(problem.filters(), n);
      blocks = ceil_div<int64_t>(columns, k);
      steps = blocks * apart;
      return;
    }
    tiles = ceil_div<int64_t>(problem.filters(), m) * ceil_div<int64_t>(columns, n);
    batches *= apart;
    const int64_t all_steps = ceil_div<int64_t>(pixels, k);
    steps = blocks = std::max<int64_t>(
        ceil_div(all_steps, std::max<int64_t>(int64_t{2} * compute_units / (tiles * batches), 1)),
        8);
    parts = ceil_div(all_steps, blocks);
    batches *= parts;
  }

  int64_t tiles, batches, blocks, steps, parts = 1;
};

// `runs` says that it moves whole runs of 16 bytes.
std::vector<Work> work_of(const ConvProblem& problem, const GemmConfig& config, const Row& row,
                          bool runs, int compute_units) {
  const auto [m, n, k] = config.tile;
  const Cover cover(problem, config, compute_units);
  const bool tma = config.pipeline.engine == CopyEngine::Tma;
  std::vector<Work> all = {{.bytes = problem.size_in_bytes(),
                            .workgroups = static_cast<double>(cover.tiles * cover.batches),
                            .occupancy = 1.0 * row.overlap,
                            .steps = static_cast<double>(cover.steps),
                            .step = {.products = 1.0 * m * n * k, .bytes = 2.0 * (m + n) * k},
                            .efficiency = row.efficiency / (runs || tma ? 1 : 3),
                            .stages = tma ? config.pipeline.stages : 1.0,
                            .round_trips = 1.4,
                            .stored = 4.0 * m * n / row.overlap}};
  if (cover.parts > 1)
    all.push_back(streaming(2 * static_cast<double>(cover.parts) * problem.w.size_in_bytes()));
  return all;
}

// Makes the copies that the kernel needs of what it reads.
void prepare(Planner& planner, ConvProblem& problem, bool by_tma) {
  if (by_tma && folds_taps(problem))
    fold_taps(planner, problem);
  else if (!problem.gradient)
    problem.w = densified(planner, problem.w);
  problem.patches.x = with_contiguous_channels(planner, problem.patches.x);
  if (problem.patches.axes.size() == 1) {  // TMA wants a second
    problem.patches.x = with_axis(problem.patches.x, 1);
    problem.patches.axes.insert(problem.patches.axes.begin(), PatchAxis());
  }
  if (problem.gradient && !pixel_pitch(problem.y)) problem.y = densified(planner, problem.y);
  if (problem.bias) problem.bias = densified(planner, *problem.bias);
  if (problem.residual) problem.residual = densified(planner, *problem.residual);
}

MemoryForm pitched_form(int inner, int width, int64_t pitch, DType dtype) {
  return {inner, width, pitch * bytes(dtype) >= kNearStrideBytes};
}

ImplicitSpec spec_of(const ConvProblem& problem, const GemmConfig& config,
                     const TensorArg& result) {
  const TensorArg& x = problem.patches.x;
  const int inner = problem.gradient ? 0 : 1;
  const int64_t length = problem.channels() * problem.patches.taps();
  ImplicitSpec spec{config, problem.patches.form(), problem.gradient, is_plain(problem)};
  spec.x =
      pitched_form(inner, width_of(x, problem.channels()), pixel_pitch(x).value_or(0), x.dtype);
  if (!spec.plain) spec.x.far = spec.patches.far;
  const TensorArg& y = problem.gradient ? problem.y : result;
  const MemoryForm of_y =
      pitched_form(inner, width_of(y, problem.filters()), pixel_pitch(y).value_or(0), DType::F32);
  const int64_t columns = spec.by_tma() ? problem.channels() : length;
  const DType w_dtype = problem.gradient ? result.dtype : x.dtype;
  const MemoryForm of_w =
      pitched_form(1, static_cast<int>(std::gcd<int64_t>(columns, kChunkBytes / bytes(w_dtype))),
                   length, w_dtype);
  spec.other = problem.gradient ? of_y : of_w;
  spec.result = problem.gradient ? of_w : of_y;
  spec.epilogue = ConvEpilogue::of(problem, result);
  if (spec.stores_by_tma() && (problem.gradient || spec.result.width != 8))
    spec.config.store = StorePath::Direct;
  return spec;
}

// The tensors that the loop moves are passed with the axes of gemm/formats.h, for their maps. The
// groups are the outer batch, and the taps of w the inner one.
NamedArguments arguments_of(const ConvProblem& problem, const ImplicitSpec& spec,
                            const Cover& cover, const TensorArg& result) {
  const Patches& patches = problem.patches;
  const TensorArg& w = problem.w;
  const TensorArg& y = problem.gradient ? problem.y : result;
  const auto by_pixels = [&](const TensorArg& tensor, int64_t columns) {
    const TensorArg matrix{tensor.address,
                           tensor.dtype,
                           {patches.pixels(), columns, problem.groups(), 1},
                           {pixel_pitch(tensor).value_or(0), 1, columns, 0}};
    return problem.gradient ? transposed(matrix) : matrix;
  };
  const TensorArg filters{w.address,
                          w.dtype,
                          {problem.filters(), problem.channels(), problem.groups(), patches.taps()},
                          {w.stride(1), 1, w.stride(0), w.stride(1) / patches.taps()}};
  NamedArguments all = patches.arguments();
  all.set("channels", problem.channels()).set("filters", problem.filters());
  all.set("groups", problem.groups()).set("blocks", cover.blocks).set("batches", cover.batches);
  all.set("x_pitch", pixel_pitch(patches.x).value_or(0)).set("y_pitch", pixel_pitch(y).value_or(0));
  all.set("other", problem.gradient ? by_pixels(y, problem.filters()) : filters);
  all.set("result", problem.gradient ? result : by_pixels(y, problem.filters()));
  if (spec.plain)
    all.set("patches", by_pixels(patches.x, problem.channels()));
  else if (spec.by_tma())
    all.set("patches", with_windows(patches));
  if (problem.bias) all.set("bias", *problem.bias);
  if (problem.residual) all.set("residual", *problem.residual);
  return all;
}

}  // namespace

std::vector<Candidate> implicit_candidates(const ConvProblem& problem, const Machine& machine) {
  if (problem.patches.x.dtype == DType::F32 || problem.patches.x.elements() == 0) return {};
  std::vector<Candidate> all;
  for (const Table& table : tables_of(machine.target)) {
    const bool by_tma = table.common.pipeline.engine == CopyEngine::Tma;
    ConvProblem seen = problem;
    Planner scratch(machine, 0);
    prepare(scratch, seen, by_tma);
    const bool runs = width_of(seen.patches.x, seen.channels()) == 8 && !seen.patches.form().far &&
                      (!seen.gradient || width_of(seen.y, seen.filters()) == 8);
    for (const Row& row : table.rows) {
      GemmConfig config = table.common;
      config.tile = row.tile;
      config.waves = row.waves;
      config.pipeline.stages = row.stages;
      config.order.dies = machine.target.dies;
      if (by_tma) config.atom = {64, row.tile[1], 16};
      const std::string_view obstacle = by_tma ? tma_obstacle(seen, folds_taps(problem))
                                        : row.needs_runs && !runs
                                            ? "it needs near channels in runs of 16 bytes"
                                            : "";
      all.push_back({Settings::of(ConvConfig{config}, 4),
                     work_of(seen, config, row, runs, machine.compute_units),
                     std::string(obstacle)});
      all.back().work.push_back(scratch.work_of_copies());
    }
  }
  return all;
}

void add_implicit(Planner& planner, ConvProblem problem, const GemmConfig& config) {
  static Memo<MainLoopPlan, ImplicitSpec> plans;
  const Target& target = planner.machine.target;
  const bool by_tma = config.pipeline.engine == CopyEngine::Tma;
  check_ranges(config);
  if (problem.patches.x.elements() == 0) fail("x is empty, which only the direct kernel takes.");
  const bool folds = folds_taps(problem);
  prepare(planner, problem, by_tma);
  if (const std::string_view why = tma_obstacle(problem, folds); by_tma && !why.empty())
    fail("{}.", why);

  const Cover cover(problem, config, planner.machine.compute_units);
  const TensorArg& wanted = problem.gradient ? problem.w : problem.y;
  const bool in_place =
      problem.gradient ? cover.parts == 1 && is_dense(wanted) : pixel_pitch(wanted).has_value();
  Extents parts = wanted.shape;
  parts.insert(parts.begin(), cover.parts);
  const TensorArg result = in_place           ? wanted
                           : problem.gradient ? planner.workspace(DType::F32, parts)
                                              : planner.workspace(wanted.dtype, wanted.shape);
  const ImplicitSpec spec = spec_of(problem, config, result);
  const auto plan = plans.get(spec, target, [&] { return plan_implicit(spec, target); });

  LaunchPlan launch = plan->launch(cover.tiles * cover.batches);
  launch.arguments =
      implicit_signature(spec, *plan).pack(arguments_of(problem, spec, cover, result));
  planner.add({&conv_implicit_family(), Settings::of(spec), std::move(launch), config.persistent});
  if (!in_place)
    problem.gradient ? add_sum_of_parts(planner, result, wanted)
                     : add_copy(planner, result, wanted);
}

}  // namespace rocke
