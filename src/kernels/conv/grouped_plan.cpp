// The configurations of convolution in small groups, and its launch.
#include <algorithm>
#include <cmath>

#include "kernels/common/checks.h"
#include "kernels/conv/grouped.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

std::string_view obstacle_to_grouped(const ConvProblem& problem) {
  const int64_t group = problem.channels();
  if (group != problem.filters() || group < 4 || group > 32 || !is_power_of_two(group) ||
      problem.y.size(-1) % 8 != 0)
    return "it takes groups of 4, 8, 16 or 32 channels and as many filters, in all a multiple of 8";
  if (!is_half(problem.input().dtype)) return "it takes float16 and bfloat16";
  for (const PatchAxis& axis : problem.patches.axes)
    if (axis.stride > 2 || axis.taps > 16 || axis.dilation > 64)
      return "it takes strides up to 2, sides up to 16 and dilations up to 64";
  if (problem.w.elements() > INT32_MAX) return "it takes fewer than 2^31 weights";
  return obstacle_to_images(problem);
}

// The tile that covers a problem with the least work, among those that load at most `halo` pixels.
struct Tiling {
  Tiling(const ConvProblem& problem, int halo)
      : spec{problem.pass, problem.input().dtype, static_cast<int>(problem.channels())} {
    const TensorArg& tiled = problem.opposite();
    spec.epilogue =
        problem.of_weights() ? ConvEpilogue{DType::F32} : ConvEpilogue::of(problem, tiled);
    std::array<TileReach, 2> reach;
    std::array<int64_t, 2> extents{};
    for (const int i : {0, 1}) {
      const PatchAxis& axis = problem.patches.axes[i];
      const bool of_data = problem.pass == ConvPass::Data;
      spec.taps[i] = static_cast<int>(axis.taps);
      spec.stride[i] = static_cast<int>(axis.stride);
      spec.dilation[i] = static_cast<int>(axis.dilation);
      spec.phase[i] = of_data ? static_cast<int>(axis.pad % axis.stride) : 0;
      reach[i] = spec.reach(i);
      origin[i] = reach[i].low + (of_data ? axis.pad / axis.stride : -axis.pad);
      extents[i] = ceil_div<int64_t>(tiled.size(i + 1), reach[i].out_step());
    }
    const auto loaded_for = [&](int axis, int64_t size) {
      return (size - 1) * reach[axis].in_step + reach[axis].span;
    };
    // As even as that many tiles can be.
    const auto evened = [](int64_t extent, int64_t most) {
      return ceil_div(extent, ceil_div(extent, most));
    };
    double least = HUGE_VAL;
    for (int64_t columns = std::min<int64_t>(extents[1], halo); columns > 0; --columns) {
      const int64_t lines = halo / loaded_for(1, columns);
      if (lines < reach[0].span || columns > kGroupedThreads ||
          columns != evened(extents[1], columns))
        continue;
      const int64_t rows = evened(
          extents[0],
          std::min((lines - reach[0].span) / reach[0].in_step + 1, kGroupedThreads / columns));
      const int64_t images = evened(
          tiled.size(0), std::min(lines / loaded_for(0, rows), kGroupedThreads / (rows * columns)));
      const std::array own = {ceil_div(tiled.size(0), images), ceil_div(extents[0], rows),
                              ceil_div(extents[1], columns)};
      const auto cost =
          static_cast<double>(own[0] * own[1] * own[2] *
                              (images * loaded_for(0, rows) * loaded_for(1, columns) +
                               2 * round_up<int64_t>(images * rows * columns, 16) + 32));
      if (cost >= least) continue;
      least = cost;
      tile = {images, rows, columns};
      loaded = {loaded_for(0, rows), loaded_for(1, columns)};
      counts = own;
    }
    spec.halo = static_cast<int>(round_up<int64_t>(tile[0] * loaded[0] * loaded[1], kPixelsAtOnce));
    spec.pixels = problem.of_weights()
                      ? static_cast<int>(round_up<int64_t>(pixels(), kPixelsAtOnce))
                      : std::min(spec.halo, kGroupedThreads);

    spec.lines = static_cast<int>(round_up<int64_t>(tile[0] * (loaded[0] + 1), 8));
    chunks = ceil_div<int64_t>(tiled.size(-1), kGroupedChannels);
  }

  int64_t pixels() const { return tile[0] * tile[1] * tile[2]; }  // zero if no window fits
  int64_t tiles() const { return counts[0] * counts[1] * counts[2]; }
  // The workgroups that share the tiles of each 64 channels.
  int64_t workers(int64_t workgroups) const {
    return ceil_div(tiles(), ceil_div(tiles(), std::max<int64_t>(workgroups / chunks, 1)));
  }

  GroupedSpec spec;
  std::array<int64_t, 3> tile{}, counts{};
  std::array<int64_t, 2> loaded{}, origin{};
  int64_t chunks;
};

std::vector<Work> grouped_work(const ConvProblem& problem, const Tiling& tiling, int occupancy,
                               const Machine& machine) {
  const GroupedSpec& spec = tiling.spec;
  const int64_t workers = tiling.workers(int64_t{occupancy} * machine.compute_units);
  const auto pixels = static_cast<double>(round_up<int64_t>(tiling.pixels(), 16));
  const double moved = (spec.halo + pixels * spec.phases()) * kGroupedChannels;
  const double products = pixels * kGroupedChannels * spec.window() * std::max(spec.group, 16);
  std::vector<Work> all = {
      {.bytes = problem.size_in_bytes(),
       .workgroups = static_cast<double>(workers * tiling.chunks),
       .occupancy = 1.0 * occupancy,
       .steps = static_cast<double>(ceil_div(tiling.tiles(), workers)),
       // The products, their reads of LDS and the copies take turns, which a second workgroup
       // partly hides.
       .step = {.operations = (products / 14 + moved * 3) * (1.05 + 0.35 / occupancy),
                .bytes = moved * 2},
       .round_trips = 3,
       .stored =
           kGroupedChannels * spec.window() * spec.group * (problem.of_weights() ? 8.0 : 4.0)}};
  if (problem.of_weights()) all.push_back(finish_work(static_cast<double>(workers), problem.w));
  return all;
}

}  // namespace

std::vector<Candidate> grouped_candidates(const ConvProblem& given, const Machine& machine) {
  if (!obstacle_to_grouped(given).empty()) return {};
  const ConvProblem problem = over_images(given);
  const Target& target = machine.target;
  std::vector<Candidate> all;
  int last = 0;
  for (const int halo : {96, 128, 192, 256, 448}) {
    const Tiling tiling(problem, halo);
    const GroupedSpec& spec = tiling.spec;
    if (tiling.pixels() == 0 || spec.halo == std::exchange(last, spec.halo) ||
        spec.registers(target) > 230)
      continue;
    const int waves = kGroupedThreads / target.wave_size / target.simds;
    const int most = std::min({target.lds_bytes / spec.lds_bytes(),
                               target.registers / waves / spec.registers(target), 4});
    for (int occupancy = std::max(most - 1, 1); occupancy <= most; ++occupancy)
      all.push_back(
          {Settings::of(ConvConfig{
               .kernel = ConvConfig::Kernel::Grouped, .halo = halo, .occupancy = occupancy}),
           grouped_work(problem, tiling, occupancy, machine)});
  }
  return all;
}

void add_grouped(Planner& planner, const ConvProblem& given, const ConvConfig& config) {
  if (const std::string_view why = obstacle_to_grouped(given); !why.empty())
    fail("kernel=grouped cannot run this call: {}.", why);
  check_range("halo", config.halo, 0, 448);

  const ConvProblem problem = over_images(given);
  const int halo = config.halo > 0 ? config.halo : 128;
  Tiling tiling(problem, halo);
  if (config.occupancy != 0) tiling.spec.occupancy = config.occupancy;
  if (tiling.pixels() == 0) fail("halo is {}, but one window covers more pixels than that.", halo);
  check_grouped(tiling.spec, planner.machine.target);
  const int64_t workers =
      tiling.workers(int64_t{tiling.spec.occupancy} * planner.machine.compute_units);

  NamedArguments arguments = {{"chunks", tiling.chunks},        {"down", tiling.counts[1]},
                              {"across", tiling.counts[2]},     {"tile_images", tiling.tile[0]},
                              {"tile_rows", tiling.tile[1]},    {"tile_columns", tiling.tile[2]},
                              {"halo_rows", tiling.loaded[0]},  {"halo_columns", tiling.loaded[1]},
                              {"row_origin", tiling.origin[0]}, {"column_origin", tiling.origin[1]},
                              {"channels", problem.y.size(-1)}, {"tile_pixels", tiling.pixels()},
                              {"tiles", tiling.tiles()},        {"workers", workers}};
  LaunchPlan launch{{static_cast<uint32_t>(workers * tiling.chunks)}, {kGroupedThreads}};
  add_over_images(planner, problem,
                  {&conv_grouped_family(), Settings::of(tiling.spec), std::move(launch)},
                  grouped_signature(tiling.spec), std::move(arguments), 8, workers);
}

}  // namespace rocke
