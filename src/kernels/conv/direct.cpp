// Convolution without the matrix units or LDS. Neighbouring threads take neighbouring runs of
// `width` filters, so their loads of w and their stores are contiguous:
//
//                          filters
//                   | t0  | t1  | t2  | t3  |
//   forward         | t0  | t1  | t2  | t3  |    a thread has `pixels` rows of y, here two
//                   | t4  | t5  | t6  | t7  |
//
// Forward, a thread walks the taps and its group's channels, `depth` at a time. It reads x for each
// of its pixels, reads one run of weights for them all, and accumulates in f32. Then comes the
// epilogue. For the weight gradient a thread has one run of one row of w,
// and walks every `parts`-th pixel. Another kernel adds the parts.
#include <cmath>
#include <numeric>

#include "kernels/common/views.h"
#include "kernels/conv/phases.h"
#include "kernels/elementwise/copy.h"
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
  ConvEpilogue epilogue{DType::F32};
};

std::vector<Setting> settings_of(DirectSpec& spec) {
  return spec.epilogue.after({{"pixels", spec.pixels},
                              {"dtype", spec.patches.dtype},
                              {"rank", spec.patches.rank},
                              {"far", spec.patches.far},
                              {"gradient", spec.gradient},
                              {"depthwise", spec.depthwise},
                              {"width", spec.width},
                              {"depth", spec.depth}});
}

Signature direct_signature(const DirectSpec& spec) {
  Signature signature = spec.patches.signature();
  signature.divisor("runs")
      .divisor("group_filters")
      .divisor("channels")
      .integers({"threads", "parts"})
      .tensor("other", spec.patches.dtype);
  spec.epilogue.add_to(signature);
  return signature;
}

// Weights, and parts of their gradient, are [taps, channels of a group, filters].
class DirectKernel {
 public:
  DirectKernel(Builder& b, const DirectSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    const Value thread = linear_workgroup(b_) * kThreads + b_.op(Opcode::ThreadIdX);
    b_.when(b_.op(Opcode::CmpUlt, {thread, p_["threads"]}), [&] {
      const auto [job, run] = runs_.divide(thread);
      filter_ = run * spec_.width;
      first_channel_ = spec_.depthwise
                           ? filter_
                           : p_.divisor("group_filters").quotient(filter_) * channels_.value;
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
  Value for_each_filter(Value x, int channel) const {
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
                for (int i = 0; i < spec_.pixels; ++i)
                  sums[i] = fma(for_each_filter(x[i], j), w, sums[i]);
              }
            });
    const Affine affine = FilterTerms(p_, always, filter_, spec_.width).affine();
    const ConvActivation activation(spec_.epilogue);
    for (int i = 0; i < spec_.pixels; ++i) {
      const Value row = job * spec_.pixels + i;
      Value y = affine(sums[i]);
      if (residual_) y = y + read(pixels[i].exists, residual_, row);
      y = activation(y, [&] { return Point{row, filter_}; });
      write_if(pixels[i].exists, run_of(result_, row), convert(y, spec_.epilogue.result_dtype));
    }
  }

  // A thread sums one weight of its filters over every `parts`-th pixel.
  void gradient(Value job) const {
    const auto [rest, channel] = channels_.divide(job);
    const Value part = rest / patches_.taps;
    const PatchReader::Position tap = patches_.tap(rest - part * patches_.taps);
    Value sum = zeros();
    b_.loop(part, patches_.pixels, p_["parts"], {&sum}, [&, channel = channel](Value index) {
      const PatchReader::Position pixel = patches_.pixel(index);
      sum = fma(for_each_filter(read_x(pixel, tap, channel), 0), read(pixel.exists, other_, index),
                sum);
    });
    write_if(tap.exists, run_of(result_, job), convert(sum, spec_.epilogue.result_dtype));
  }

  Builder& b_;
  const DirectSpec& spec_;
  Parameters p_ = direct_signature(spec_).declare(b_);
  PatchReader patches_{p_, spec_.patches};
  Divisor runs_ = p_.divisor("runs"), channels_ = p_.divisor("channels");
  Value other_ = p_["other"];  // w, or for the gradient y
  Value result_ = p_["result"], residual_ = p_["residual"];
  Value filter_, first_channel_;
};

ir::KernelDef build_direct(const Settings& settings, const Target& target) {
  const auto spec = settings.as<DirectSpec>();
  check_range("pixels", spec.pixels, 1, 8);
  check_form("a run of filters", {1, spec.width}, spec.patches.dtype);
  check_form("a run of channels", {1, spec.depth}, spec.patches.dtype);
  if (spec.depth > 1 && (spec.depthwise || spec.gradient))
    fail("depth is for the forward pass of groups of several channels.");
  Builder b(format("conv_direct{}{}_{}", spec.depthwise ? "_depthwise" : "",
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
                  .gradient = problem.of_weights(),
                  .depthwise = problem.channels() == 1 && problem.filters() == 1};
  spec.width = spec.depthwise ? run : static_cast<int>(std::gcd<int64_t>(most, problem.filters()));
  if (!spec.depthwise && !spec.gradient)
    spec.depth = static_cast<int>(std::gcd<int64_t>(run, problem.channels()));
  return spec;
}

}  // namespace

const Family& conv_direct_family() {
  static const Family family{"conv_direct", build_direct};
  return family;
}

std::vector<Candidate> direct_candidates(const ConvProblem& problem, const Machine& machine) {
  if (problem.pass == ConvPass::Data) {
    const std::vector<ConvProblem> phases = phases_of(problem);
    if (phases.empty()) return {{Settings::of(ConvConfig{.pixels = 1})}};
    return over_phases(phases,
                       [&](const ConvProblem& phase) { return direct_candidates(phase, machine); });
  }
  const DirectSpec spec = spec_of(problem);
  std::vector<Candidate> all;
  for (int pixels = 1; pixels <= (problem.of_weights() ? 1 : 4); pixels *= 2) {
    // The threads of a gradient share out its pixels until they fill the GPU.
    const double threads = problem.of_weights()
                               ? 2048.0 * machine.compute_units
                               : static_cast<double>(problem.y.elements()) / spec.width / pixels;
    const double workgroups = std::ceil((threads + 1) / kThreads);
    const double products = 1.0 * kThreads * pixels * spec.width * spec.depth;  // of a step
    // Beside each product: a share of converting its operands, and of finding them.
    const double instructions =
        1.5 + 1.5 / pixels + (12.0 + 12.0 / pixels) / (spec.width * spec.depth);
    // One more launch lays the weights out, or adds the parts of their gradient.
    all.push_back({Settings::of(ConvConfig{.pixels = pixels}),
                   {{.bytes = problem.size_in_bytes(),
                     .workgroups = workgroups,
                     .occupancy = 4,
                     .steps = std::ceil(problem.multiply_adds() / workgroups / products),
                     .step = {.operations = products * instructions * 1.5},
                     .stages = 1},
                    streaming(problem.of_weights() ? threads * spec.width * 8 : 0)}});
    if (!problem.of_weights() && !is_dense(problem.y))
      all.back().work.push_back(streaming(6 * problem.y.size_in_bytes()));
  }
  return all;
}

void add_direct(Planner& planner, const ConvProblem& given, int pixels_each) {
  if (given.pass == ConvPass::Data) {
    for (const ConvProblem& phase : prepared_phases(planner, given))
      add_direct(planner, phase, pixels_each);
    return;
  }
  ConvProblem problem = given;
  problem.patches.x = with_contiguous_channels(planner, problem.patches.x);
  DirectSpec spec = spec_of(problem);
  spec.pixels = pixels_each;
  check_range("pixels", spec.pixels, 1, 8);
  const TensorArg w = with_axis_last(with_axis_last(problem.w, 0), 0);
  const int64_t runs = problem.y.size(-1) / spec.width;
  const int64_t pixels = problem.patches.pixels();
  const int64_t each_part = w.elements() / spec.width;
  const int64_t parts =
      problem.of_weights()
          ? std::clamp<int64_t>(int64_t{2048} * planner.machine.compute_units / each_part, 1,
                                ceil_div<int64_t>(pixels, 16))
          : 1;
  const int64_t threads =
      problem.of_weights() ? parts * each_part : ceil_div<int64_t>(pixels, spec.pixels) * runs;
  if (threads > kMaxExtent)
    fail("it would take {} threads; the limit is {}. Split the batch.", threads, kMaxExtent);

  Extents part_shape = w.shape;
  part_shape.insert(part_shape.begin(), parts);
  DenseResults results(planner);
  const TensorArg result = problem.of_weights() ? planner.workspace(DType::F32, part_shape)
                                                : results.place_of(problem.y);
  spec.epilogue = ConvEpilogue::of(problem, result);
  NamedArguments arguments = problem.patches.arguments();
  arguments.set("runs", runs)
      .set("group_filters", problem.filters())
      .set("channels", problem.channels());
  arguments.set("threads", threads).set("parts", parts).set("result", result);
  arguments.set("other", densified(planner, problem.of_weights() ? problem.y : w));
  problem.pass_to(planner, arguments);
  LaunchPlan launch{linear_grid(ceil_div<int64_t>(threads, kThreads)), {kThreads}};
  launch.arguments = direct_signature(spec).pack(arguments);
  planner.add({&conv_direct_family(), Settings::of(spec), std::move(launch)});
  problem.of_weights() ? add_sum_of_parts(planner, result, w) : results.deliver();
}

}  // namespace rocke
