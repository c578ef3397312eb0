// Convolution without the matrix units. Neighbouring threads take neighbouring runs of filters.
#include <numeric>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/conv/geometry.h"
#include "kernels/conv/problem.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/reduce.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kThreads = 256;

struct DirectSpec {
  int pixels = 1;  // that share a thread's weights
  PatchForm patches;
  bool gradient = false;
  bool depthwise = false;  // each filter of a run has a channel of its own, else all share one
  int width = 1;           // filters of a run
  int depth = 1;           // channels of a group that are read at once
  bool bias = false, residual = false;
  DType result_dtype = DType::F32, bias_dtype = DType::F32, residual_dtype = DType::F32;
  Activation activation = Activation::None;
};

std::vector<Setting> settings_of(DirectSpec& spec) {
  return {{"pixels", spec.pixels},
          {"dtype", spec.patches.dtype},
          {"rank", spec.patches.rank},
          {"far", spec.patches.far},
          {"gradient", spec.gradient},
          {"depthwise", spec.depthwise},
          {"width", spec.width},
          {"depth", spec.depth},
          {"bias", spec.bias},
          {"residual", spec.residual},
          {"result_dtype", spec.result_dtype},
          {"bias_dtype", spec.bias_dtype},
          {"residual_dtype", spec.residual_dtype},
          {"activation", [&spec] { return std::string(name(spec.activation)); },
           [&spec](std::string_view text) { spec.activation = parse_activation(text); }}};
}

// Weights, and parts of their gradient, are [taps, channels of a group, filters].
class DirectKernel {
 public:
  DirectKernel(Builder& b, const DirectSpec& spec)
      : b_(b),
        spec_(spec),
        patches_(b, spec.patches),
        runs_(b, "runs"),
        group_filters_(b, "group_filters"),
        channels_(b, "channels") {}

  void build() {
    const Value thread = linear_workgroup(b_) * kThreads + b_.op(Opcode::ThreadIdX);
    b_.when(b_.op(Opcode::CmpUlt, {thread, threads_}), [&] {
      const auto [job, run] = runs_.divide(thread);
      filter_ = run * spec_.width;
      first_channel_ =
          spec_.depthwise ? filter_ : group_filters_.divide(filter_)[0] * channels_.value;
      spec_.gradient ? gradient(job) : forward(job);
    });
  }

 private:
  Value zeros() const { return b_.zero(ir::Type::vector(DType::F32, spec_.width)); }
  // This thread's run in a row of a dense matrix with a column for each filter.
  Value run_of(Value matrix, Value row) const {
    return offset_by(matrix, wide(row) * wide(runs_.value * spec_.width) + wide(filter_));
  }
  Value read(Value inside, Value matrix, Value row) const {
    return convert(read_if(inside, run_of(matrix, row), spec_.width), DType::F32);
  }

  Value read_x(const PatchReader::Position& pixel, const PatchReader::Position& tap,
               Value channel) const {
    return convert(patches_.read(pixel, tap, first_channel_ + channel,
                                 spec_.depthwise ? spec_.width : spec_.depth),
                   DType::F32);
  }
  Value facing(Value x, int channel) const {
    return spec_.depthwise ? x : splat(slice(x, channel), spec_.width);
  }

  void forward(Value job) const {
    std::vector<PatchReader::Position> pixels;
    for (int i = 0; i < spec_.pixels; ++i) pixels.push_back(patches_.pixel(job * spec_.pixels + i));
    std::vector<Value> sums(spec_.pixels, zeros());
    const Value always = b_.integer(1, DType::I1);
    b_.loop(b_.integer(0), patches_.taps * channels_.value, b_.integer(spec_.depth), {&sums},
            [&](Value column) {
              const auto [index, channel] =
                  spec_.depthwise ? Point{column, b_.integer(0)} : channels_.divide(column);
              const PatchReader::Position tap = patches_.tap(index);
              std::vector<Value> x;
              for (const PatchReader::Position& pixel : pixels)
                x.push_back(read_x(pixel, tap, channel));
              for (int j = 0; j < spec_.depth; ++j) {
                const Value w = read(always, other_, column + j);
                for (int i = 0; i < spec_.pixels; ++i) sums[i] = fma(facing(x[i], j), w, sums[i]);
              }
            });
    for (int i = 0; i < spec_.pixels; ++i) {
      const Value row = job * spec_.pixels + i;
      if (bias_) sums[i] = sums[i] + read(always, bias_, b_.integer(0));
      if (residual_) sums[i] = sums[i] + read(pixels[i].exists, residual_, row);
      write_if(pixels[i].exists, run_of(result_, row),
               convert(activate(spec_.activation, sums[i]), spec_.result_dtype));
    }
  }

  // A thread sums one weight of its filters over every `parts`-th pixel.
  void gradient(Value job) const {
    const auto [rest, channel] = channels_.divide(job);
    const Value part = rest / patches_.taps;
    const PatchReader::Position tap = patches_.tap(rest - part * patches_.taps);
    Value sum = zeros();
    b_.loop(part, patches_.pixels, parts_, {&sum}, [&, channel = channel](Value index) {
      const PatchReader::Position pixel = patches_.pixel(index);
      sum = fma(facing(read_x(pixel, tap, channel), 0), read(pixel.exists, other_, index), sum);
    });
    write_if(tap.exists, run_of(result_, job), convert(sum, spec_.result_dtype));
  }

  Builder& b_;
  const DirectSpec& spec_;
  PatchReader patches_;
  PatchDivisor runs_, group_filters_, channels_;
  Value threads_ = b_.parameter("threads", DType::I32);
  Value parts_ = b_.parameter("parts", DType::I32);
  Value other_ = pointer_parameter(b_, "other", spec_.patches.dtype);
  Value result_ = pointer_parameter(b_, "result", spec_.result_dtype);
  Value bias_ = spec_.bias ? pointer_parameter(b_, "bias", spec_.bias_dtype) : Value();
  Value residual_ =
      spec_.residual ? pointer_parameter(b_, "residual", spec_.residual_dtype) : Value();
  Value filter_, first_channel_;
};

ir::KernelDef build_direct(std::string_view text, const Target& target) {
  const auto spec = parse_spec<DirectSpec>(text);
  check_range("pixels", spec.pixels, 1, 8);
  check_form("a run of filters", {1, spec.width}, spec.patches.dtype);
  check_form("a run of channels", {1, spec.depth}, spec.patches.dtype);
  if (spec.depth > 1 && (spec.depthwise || spec.gradient))
    fail("depth is for the forward pass of groups of several channels.");
  for (const DType type : {spec.result_dtype, spec.bias_dtype, spec.residual_dtype})
    require_float("a type of the result", type);
  Builder b(format("conv_{}{}_{}", spec.depthwise ? "depthwise" : "direct",
                   spec.gradient ? "_weight_grad" : "", name(spec.patches.dtype)),
            &target);
  b.definition().block_size = kThreads;
  DirectKernel(b, spec).build();
  return std::move(b).finish();
}

DirectSpec spec_of(const ConvProblem& problem) {
  const TensorArg& x = problem.patches.x;
  const int most = 16 / bytes(x.dtype);
  const int run = run_width(x, most);
  DirectSpec spec{.patches = problem.patches.form(),
                  .gradient = problem.gradient,
                  .depthwise = problem.channels() == 1 && problem.filters() == 1};
  spec.width = spec.depthwise ? run : static_cast<int>(std::gcd<int64_t>(most, problem.filters()));
  if (!spec.depthwise && !spec.gradient)
    spec.depth = static_cast<int>(std::gcd<int64_t>(run, problem.channels()));
  spec.activation = problem.activation;
  return spec;
}

}  // namespace

const Family& conv_direct_family() {
  static const Family family{"conv_direct", build_direct};
  return family;
}

std::vector<Candidate> direct_candidates(const ConvProblem& problem, const Machine& machine) {
  constexpr double kInstructionsEachSecond = 1.5e11;  // of a unit's lanes
  const DirectSpec spec = spec_of(problem);
  std::vector<Candidate> all;
  for (int pixels = 1; pixels <= (problem.gradient ? 1 : 4); pixels *= 2) {
    const double threads = static_cast<double>(problem.y.elements()) / spec.width / pixels;
    const double busy =
        problem.gradient ? 1 : std::min(1.0, (threads + 1) / (1024.0 * machine.compute_units));
    // Beside each product: a share of converting its operands, and of finding them.
    const double instructions =
        1.5 + 1.5 / pixels + (12.0 + 12.0 / pixels) / (spec.width * spec.depth);
    all.push_back({format("pixels={}", pixels),
                   problem.multiply_adds() * instructions /
                       (kInstructionsEachSecond * machine.compute_units * busy)});
  }
  return all;
}

void add_direct(Planner& planner, ConvProblem problem, std::string_view config) {
  problem.patches.x = with_contiguous_channels(planner, problem.patches.x);
  DirectSpec spec = spec_of(problem);
  read_settings(config, {{"pixels", spec.pixels}});
  check_range("pixels", spec.pixels, 1, 8);
  const TensorArg w = with_axis_last(with_axis_last(problem.w, 0), 0);
  const int64_t runs = problem.y.size(-1) / spec.width;
  const int64_t pixels = problem.patches.pixels();
  const int64_t each_part = w.elements() / spec.width;
  const int64_t parts =
      problem.gradient
          ? std::clamp<int64_t>(int64_t{2048} * planner.machine.compute_units / each_part, 1,
                                ceil_div<int64_t>(pixels, 16))
          : 1;
  const int64_t threads =
      problem.gradient ? parts * each_part : ceil_div<int64_t>(pixels, spec.pixels) * runs;
  if (threads > kMaxExtent)
    fail("it would take {} threads; the limit is {}. Split the batch.", threads, kMaxExtent);

  Extents part_shape = w.shape;
  part_shape.insert(part_shape.begin(), parts);
  const bool in_place = !problem.gradient && is_dense(problem.y) && problem.y.address % 16 == 0;
  const TensorArg result = in_place           ? problem.y
                           : problem.gradient ? planner.workspace(DType::F32, part_shape)
                                              : planner.workspace(problem.y.dtype, problem.y.shape);
  spec.result_dtype = result.dtype;
  LaunchPlan launch{linear_grid(ceil_div<int64_t>(threads, kThreads)), {kThreads}};
  std::vector<Argument>& arguments = launch.arguments;
  problem.patches.add_arguments(arguments);
  for (const int64_t divisor : {runs, problem.filters(), problem.channels()})
    PatchDivisor::add_arguments(arguments, divisor);
  arguments.insert(arguments.end(),
                   {int32_argument(threads), int32_argument(parts),
                    Pointer{densified(planner, problem.gradient ? problem.y : w).address},
                    Pointer{result.address}});
  const auto add = [&](const std::optional<TensorArg>& tensor, bool& present, DType& dtype) {
    if (!tensor) return;
    present = true;
    dtype = tensor->dtype;
    arguments.emplace_back(Pointer{densified(planner, *tensor).address});
  };
  add(problem.bias, spec.bias, spec.bias_dtype);
  add(problem.residual, spec.residual, spec.residual_dtype);
  planner.add({&conv_direct_family(), spec_text(spec), std::move(launch)});
  if (!in_place)
    problem.gradient ? add_sum_of_parts(planner, result, w) : add_copy(planner, result, problem.y);
}

}  // namespace rocke
