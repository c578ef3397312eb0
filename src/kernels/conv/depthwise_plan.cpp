// The configurations of depthwise convolution, and its launch.
#include <algorithm>
#include <cmath>

#include "kernels/conv/depthwise.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

std::string_view obstacle_to_depthwise(const ConvProblem& problem) {
  if (problem.channels() != 1 || problem.filters() != 1 || problem.groups() % 2 != 0)
    return "it takes an even number of groups, each of one channel and one filter";
  for (const PatchAxis& axis : problem.patches.axes)
    if (axis.dilation != 1 || axis.stride > 4 || axis.taps > 64)
      return "it takes strides up to 4, sides up to 64 and no dilation";
  return obstacle_to_images(problem);
}

DepthwiseSpec depthwise_spec(const ConvProblem& problem, int width, int columns, int ahead) {
  const PatchAxis &down = problem.patches.axes[0], &along = problem.patches.axes[1];
  const TensorArg& held = problem.opposite();
  const bool of_data = problem.pass == ConvPass::Data;
  return {problem.pass,
          problem.input().dtype,
          {static_cast<int>(down.taps), static_cast<int>(along.taps)},
          {static_cast<int>(down.stride), static_cast<int>(along.stride)},
          of_data ? static_cast<int>(along.pad % along.stride) : 0,
          problem.of_weights() && columns > 0
              ? static_cast<int>(round_up<int64_t>(held.size(2), columns) - held.size(2))
              : 0,
          width,
          columns,
          ahead,
          problem.of_weights() ? ConvEpilogue{DType::F32} : ConvEpilogue::of(problem, held)};
}

// How threads share out a problem. A workgroup has `lanes` runs of channels for each of `slots`
// groups of columns, and one strip.
struct Shares {
  Shares(const ConvProblem& problem, const DepthwiseSpec& spec)
      : runs(problem.groups() / spec.width) {
    const TensorArg& held = problem.opposite();
    row_shift = spec.of_data() ? problem.patches.axes[0].pad % spec.stride[0] : 0;
    steps = ceil_div<int64_t>(held.size(1) + row_shift, spec.rows_finished());
    across = ceil_div<int64_t>(held.size(2), spec.columns);
    // The fewest idle threads, with a charge for short runs and for those that split a sector.
    double least = HUGE_VAL;
    for (int64_t count = std::min<int64_t>(runs, kMostLanes); count > 0; --count) {
      const int64_t size = count * spec.width * bytes(spec.dtype);
      const auto workgroups = static_cast<double>(
          ceil_div(runs, count) * ceil_div(held.size(0) * across, kDepthwiseThreads / count));
      const double cost =
          workgroups *
          (count == runs ? 1 : 1 + (size % 32 == 0 ? 8.0 : 40.0) / static_cast<double>(size));
      if (cost >= least) continue;
      least = cost;
      lanes = count;
    }
    blocks = ceil_div(held.size(0) * across, slots());
  }

  int64_t slots() const { return kDepthwiseThreads / lanes; }
  int64_t chunks() const { return ceil_div(runs, lanes); }
  int64_t strip(int64_t strips) const { return ceil_div(steps, strips); }
  // No more than these, and none of them empty.
  int64_t strips_within(int64_t most) const {
    return ceil_div(steps, strip(std::max<int64_t>(most, 1)));
  }

  int64_t runs, row_shift, steps, across, lanes = 1, blocks;
};

int depthwise_occupancy(const DepthwiseSpec& spec, const Target& target) {
  return spec.waves(target) * target.simds * target.wave_size / kDepthwiseThreads /
         target.compute_units_of_processor;
}

// The counts of instructions beside the products are fitted to measured times.
std::vector<Work> depthwise_work(const ConvProblem& problem, const DepthwiseSpec& spec,
                                 const Shares& shares, int64_t strips, const Machine& machine) {
  const Target& target = machine.target;
  const bool gradient = problem.of_weights();
  const double accesses =
      spec.rows_loaded() * spec.columns_loaded() + spec.rows_finished() * spec.columns;
  const double products =
      1.0 * spec.window() * spec.width * spec.columns / (spec.of_data() ? spec.stride[1] : 1);
  const int64_t strip = shares.strip(strips);
  const int64_t most = ceil_div<int64_t>(problem.input().size(1), spec.rows_loaded());
  const auto steps =
      static_cast<double>(round_up<int64_t>(std::min(strip + spec.warm_up(), most), spec.ahead));
  const double once = spec.window() * spec.width * (gradient ? 14 : 1.4);
  const double instructions =
      (products * (gradient ? static_cast<double>(strip) : steps) + once) / steps +
      (gradient ? spec.warm_up() * spec.columns * spec.width : 0) +
      accesses * (2 * spec.width + 4) + 44;
  const auto workgroups = static_cast<double>(shares.chunks() * shares.blocks * strips);
  const double occupancy = depthwise_occupancy(spec, target);
  // A wave that has its SIMD to itself issues about half the time.
  const double waves = std::min(std::ceil(workgroups / machine.compute_units), occupancy) /
                       occupancy * spec.waves(target);
  std::vector<Work> all = {
      {.bytes = 1.2 * problem.size_in_bytes(),
       .workgroups = workgroups,
       .occupancy = occupancy,
       .steps = steps,
       .step = {.operations = instructions * kDepthwiseThreads * (1.07 + 0.92 / waves),
                .bytes = accesses * kDepthwiseThreads * spec.width * bytes(spec.dtype)},
       .stages = 1.6 * spec.ahead,
       .round_trips = 0.3}};
  if (problem.of_weights())
    all.push_back(finish_work(static_cast<double>(shares.blocks * strips), problem.w));
  return all;
}

}  // namespace

std::vector<Candidate> depthwise_candidates(const ConvProblem& given, const Machine& machine) {
  if (!obstacle_to_depthwise(given).empty()) return {};
  const ConvProblem problem = over_images(given);
  const int unit =
      problem.pass == ConvPass::Data ? static_cast<int>(problem.patches.axes[1].stride) : 1;
  std::vector<Candidate> all;
  for (const int width : {2, 4, 8}) {
    for (const int count : {1, 2, 4, 7}) {
      DepthwiseSpec spec = depthwise_spec(problem, width, count * unit, 1);
      if (problem.groups() % width != 0 || width * bytes(spec.dtype) > tile::kChunkBytes ||
          spec.columns > 16 || (count > 1 && spec.columns / 2 >= problem.opposite().size(2)))
        continue;
      const Shares shares(problem, spec);
      // A large window has enough products in a step to hide the next one's loads.
      for (; spec.ahead <= (spec.window() > 25  ? 1
                            : spec.window() > 4 ? 2
                                                : 4) &&
             spec.registers() <= 250;
           spec.ahead *= 2) {
        const int64_t resident =
            int64_t{machine.compute_units} * depthwise_occupancy(spec, machine.target);
        int64_t last = 0;
        for (const int64_t halves : {0, 1, 2, 4, 6}) {  // of the workgroups that the GPU holds
          const int64_t strips =
              shares.strips_within(halves * resident / 2 / (shares.chunks() * shares.blocks));
          if (strips == std::exchange(last, strips)) continue;
          all.push_back({Settings::of(ConvConfig{.kernel = ConvConfig::Kernel::Depthwise,
                                                 .width = width,
                                                 .columns = spec.columns,
                                                 .strips = static_cast<int>(strips),
                                                 .ahead = spec.ahead}),
                         depthwise_work(problem, spec, shares, strips, machine)});
        }
      }
    }
  }
  return all;
}

void add_depthwise(Planner& planner, const ConvProblem& given, const ConvConfig& config) {
  if (const std::string_view why = obstacle_to_depthwise(given); !why.empty())
    fail("kernel=depthwise cannot run this call: {}.", why);
  const ConvProblem problem = over_images(given);
  const PatchAxis &down = problem.patches.axes[0], &along = problem.patches.axes[1];
  const DepthwiseSpec spec =
      depthwise_spec(problem, config.width != 0 ? config.width : 2,
                     config.columns != 0 ? config.columns : static_cast<int>(along.stride),
                     config.ahead != 0 ? config.ahead : 1);
  check_depthwise(spec);
  check_range("strips", config.strips, 0, 1 << 20);
  if (problem.groups() % spec.width != 0)
    fail("width is {}, but must divide the {} channels.", spec.width, problem.groups());
  const Shares shares(problem, spec);
  const int64_t strips = shares.strips_within(config.strips);

  NamedArguments arguments = {
      {"chunks", shares.chunks()},
      {"strips", strips},
      {"lanes", shares.lanes},
      {"across", shares.across},
      {"runs", shares.runs},
      {"slots", shares.slots()},
      {"strip", shares.strip(strips)},
      {"steps", shares.steps},
      {"row_origin", spec.of_data() ? down.pad / down.stride : down.taps - down.stride - down.pad},
      {"column_origin",
       spec.of_data() ? along.pad / along.stride - spec.columns_back() : -along.pad},
      {"row_shift", shares.row_shift},
      {"parts", shares.blocks * strips}};
  LaunchPlan launch{linear_grid(shares.chunks() * shares.blocks * strips), {kDepthwiseThreads}};
  add_over_images(
      planner, problem, {&conv_depthwise_family(), Settings::of(spec), std::move(launch)},
      depthwise_signature(spec), std::move(arguments), spec.width, shares.blocks * strips);
}

}  // namespace rocke
