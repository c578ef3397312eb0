// Convolution and its two gradients. x is [batch, input..., channels], and w is
// [filters, taps..., channels of a group].
#include <algorithm>
#include <cmath>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/conv/problem.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"

namespace rocke {
namespace {

using enum OptionKind;

// A gradient that is a sum of nothing.
bool is_zero(const ConvProblem& problem) {
  return problem.pass != ConvPass::Forward && problem.y.elements() == 0;
}

// The same work as a call of gemm, if each window is one pixel.
std::optional<Call> as_gemm(const ConvProblem& problem) {
  const TensorArg& x = problem.patches.x;
  const auto x_pitch = pixel_pitch(x), y_pitch = pixel_pitch(problem.y);
  // The activation of gemm comes before its residual.
  if (!problem.patches.is_plain() || problem.groups() != 1 || !x_pitch || !y_pitch ||
      problem.residual || ConvEpilogue::of(problem, problem.y).has_norm() || x.elements() == 0)
    return std::nullopt;
  const int64_t pixels = problem.patches.pixels();
  if (pixels > tile::kMaxExtent) return std::nullopt;
  const auto matrix = [](const TensorArg& tensor, int64_t rows, int64_t pitch) {
    return TensorArg{
        tensor.address, tensor.dtype, {rows, tensor.size(-1)}, {pitch, tensor.stride(-1)}};
  };
  const auto turned = [](const TensorArg& tensor) { return permuted(tensor, {1, 0}); };
  const TensorArg xs = matrix(x, pixels, *x_pitch), ys = matrix(problem.y, pixels, *y_pitch);
  const TensorArg ws = matrix(problem.w, problem.filters(), problem.w.stride(1));
  const auto [a, b, out] = problem.pass == ConvPass::Forward ? std::array{xs, turned(ws), ys}
                           : problem.of_weights()            ? std::array{turned(ys), xs, ws}
                                                             : std::array{ys, ws, xs};
  Call call(operation("gemm"));
  call.set("a", a);
  call.set("b", b);
  call.set("out", out);
  if (const std::optional<TensorArg>& bias = problem.terms[kConvBias]) call.set("bias", *bias);
  if (!problem.function.empty()) call.set_option("epilogue", problem.function);
  if (problem.activation != tile::Activation::None)
    call.set_option("activation", std::string(name(problem.activation)));
  check_call(call);
  return call;
}

std::vector<Candidate> candidates_of(const ConvProblem& problem, const Machine& machine) {
  if (is_zero(problem)) return {{Settings::of(ConvConfig{.pixels = 1})}};
  std::vector<Candidate> all;
  // Its estimate does not know how slow TMA is on short rows.
  const bool slow = machine.target.has(Feature::Tma) &&
                    (problem.channels() | problem.filters()) %
                            (std::min(problem.channels(), problem.filters()) < 64 ? 64 : 16) !=
                        0;
  if (const std::optional<Call> product = slow ? std::nullopt : as_gemm(problem))
    all.push_back({Settings::of(ConvConfig{.kernel = ConvConfig::Kernel::Gemm}),
                   best_candidate(*product, machine).work});
  for (const auto list : {depthwise_candidates, grouped_candidates, stem_candidates,
                          implicit_candidates, direct_candidates})
    for (Candidate& each : list(problem, machine)) all.push_back(std::move(each));
  // The shipped ranker knows neither two teams nor the stem kernel.
  const auto seconds = [&](const Candidate& each) {
    return each.obstacle.empty() ? estimate(each.work, machine).seconds : HUGE_VAL;
  };
  Candidate& best = *std::ranges::min_element(all, {}, seconds);
  const auto config = best.config.as<ConvConfig>();
  best.settled = machine.target.has(Feature::Wgmma) &&
                 (config.loop.teams > 1 || config.kernel == ConvConfig::Kernel::Stem);
  return all;
}

void add_conv(Planner& planner, const ConvProblem& problem, const ConvConfig& config) {
  using enum ConvConfig::Kernel;
  config.check();
  if (is_zero(problem))
    return add_clear(planner, problem.of_weights() ? problem.w : problem.patches.x);
  if (config.pixels) return add_direct(planner, problem, *config.pixels);
  if (config.kernel == Implicit) return add_implicit(planner, problem, config);
  if (config.kernel == Depthwise) return add_depthwise(planner, problem, config);
  if (config.kernel == Grouped) return add_grouped(planner, problem, config);
  if (config.kernel == Stem) return add_stem(planner, problem, config);
  const std::optional<Call> product = as_gemm(problem);
  if (!product)
    fail(
        "kernel=gemm needs one tap, one group and evenly spaced pixels, with no stride, padding, "
        "norm or residual.");
  planner.run(*product);
}

int64_t groups_of(const Call& call, int64_t channels, int64_t filters) {
  const auto groups = call.get<int64_t>("groups", 1);
  if (groups < 1 || channels % groups != 0 || filters % groups != 0)
    fail("groups is {}, but must divide both the {} channels and the {} filters.", groups, channels,
         filters);
  check_range("the number of filters", filters, 0, tile::kMaxExtent / 2);
  return groups;
}

// With no y yet.
ConvProblem checked_problem(const Call& call, const TensorArg& x, const TensorArg& w) {
  const int rank = spatial_rank("x", x.shape);
  if (w.rank() != rank + 2)
    fail("w has shape {}, but must have as many axes as x, whose shape is {}.", shape_text(w.shape),
         shape_text(x.shape));
  const int64_t groups = groups_of(call, x.size(-1), w.size(0));
  if (w.size(-1) * groups != x.size(-1))
    fail(
        "x has {} channels, so with groups={} the last axis of w must have {}, not {}. Both are "
        "channels-last.",
        x.size(-1), groups, x.size(-1) / groups, w.size(-1));
  ConvProblem problem{
      {},
      {x, window_axes(call, x.shape, Extents(w.shape.begin() + 1, w.shape.end() - 1))},
      with_axis(w, 0)};
  if (w.size(0) > 0) problem.w = split_axis(w, 0, w.size(0) / groups);
  return problem;
}

void check_types(const Call& call, std::string_view first, std::string_view second) {
  require_float(first, call[first].dtype);
  require_type(format("{}, like {},", second, first), call[second].dtype, {call[first].dtype});
}

void check_result(Call& call, DType usual, const Extents& shape) {
  require_float("the result", call.output("out", result_type(call, usual), shape).dtype);
}

ConvProblem forward_problem(const Call& call) {
  ConvProblem problem = checked_problem(call, call["x"], call["w"]);
  problem.y = call["out"];
  for (int i = 0; i < kConvTerms; ++i)
    if (call.has(kConvTermNames[i])) problem.terms[i] = call[kConvTermNames[i]];
  problem.norm_eps = call.get("norm_eps", 1e-5);
  problem.function = call.get<std::string>("epilogue");
  if (call.has("residual")) problem.residual = stretched(call["residual"], problem.y.shape);
  problem.activation = tile::parse_activation(call.get<std::string>("activation", "none"));
  return problem;
}

Operation with_problem(Operation op, ConvProblem (*problem)(const Call&)) {
  op.options = with_window_options(std::move(op.options));
  op.options.insert(op.options.end(), {{"groups", Integer}, {"out_dtype", Type}});
  op.flops = [problem](const Call& call) { return 2 * problem(call).multiply_adds(); };
  op.families = {&conv_implicit_family(), &conv_depthwise_family(), &conv_grouped_family(),
                 &conv_direct_family(), &conv_finish_family()};
  if (op.name == "conv2d") op.families.push_back(&conv_stem_family());
  op.candidates = [problem](const Call& call, const Machine& machine) {
    return candidates_of(problem(call), machine);
  };
  op.plan = [problem](const Call& call, const Settings& config, Planner& planner) {
    add_conv(planner, problem(call), config.as<ConvConfig>());
  };
  return op;
}

void check_fusions(const Call& call) {
  if (call.has("norm_mean") != call.has("norm_variance"))
    fail(
        "norm_mean and norm_variance are a batch norm's running statistics. Give both or neither.");
  if (call.has("norm_eps") && !call.has("norm_variance"))
    fail("norm_eps is added to norm_variance, and there is none.");
  if (const auto eps = call.get<double>("norm_eps"); !(eps >= 0))
    fail("norm_eps is {}, but must not be negative.", eps);
  if (const auto text = call.get<std::string>("epilogue"); !text.empty())
    static_cast<void>(ElementFunction(text, 0));
}

Operation forward_operation(int rank, std::vector<std::string> samples) {
  const auto check = [rank](Call& call) {
    check_types(call, "x", "w");
    const TensorArg& x = require_rank(
        call, "x", rank + 2, format("[N, {}, C]", std::array{"W", "H, W", "D, H, W"}[rank - 1]));
    const Extents shape =
        checked_problem(call, x, call["w"]).patches.result_shape(call["w"].size(0));
    for (const std::string_view name : kConvTermNames) {
      require_shape(call, name, {shape.back()});
      require_float_broadcast(call, name, shape);
    }
    require_float_broadcast(call, "residual", shape);
    check_fusions(call);
    check_result(call, x.dtype, shape);
    forward_problem(call);
  };
  Operation op = with_problem({.name = format("conv{}d", rank),
                               .ports = {{"x"},
                                         {"w"},
                                         {.name = "bias", .optional = true},
                                         {.name = "residual", .optional = true, .in_place = true},
                                         {"out", Port::Role::Output}},
                               .options = {{"activation", Text}},
                               .check = check,
                               .samples = std::move(samples)},
                              forward_problem);
  for (const std::string_view name : std::span(kConvTermNames).subspan(kNormMean))
    op.ports.push_back({.name = std::string(name), .optional = true});
  op.options.insert(op.options.end(), {{"norm_eps", Real}, {"epilogue", Text}});
  return op;
}

// The convolution that a gradient belongs to.
ConvProblem gradient_problem(const Call& call, ConvPass pass, const TensorArg& x,
                             const TensorArg& w) {
  ConvProblem problem = checked_problem(call, x, w);
  require_shape(call, "dy", problem.patches.result_shape(w.size(0)));
  problem.y = call["dy"];
  problem.pass = pass;
  return problem;
}

ConvProblem weight_problem(const Call& call) {
  return gradient_problem(call, ConvPass::Weights, call["x"], call["out"]);
}

ConvProblem data_problem(const Call& call) {
  return gradient_problem(call, ConvPass::Data, call["out"], call["w"]);
}

// The shape [first, option..., last], or that of out.
Extents gradient_shape(const Call& call, std::string_view option, int64_t first, int64_t last) {
  const int rank = spatial_rank("dy", call["dy"].shape);
  if (!call.has(option) && !call.has("out")) fail("it needs {}, or out=.", option);
  if (!call.has(option) && call["out"].rank() != rank + 2)
    fail("out must have as many axes as dy.");
  Extents shape = call.has(option)
                      ? per_axis(call, option, rank)
                      : Extents(call["out"].shape.begin() + 1, call["out"].shape.end() - 1);
  shape.insert(shape.begin(), first);
  shape.push_back(last);
  return shape;
}

}  // namespace

Operation conv1d_operation() {
  return forward_operation(1, {"x=bf16[8,4096,512] w=bf16[512,4,1] bias=bf16[512] groups=512 "
                               "padding=[3,0] activation=silu"});
}

Operation conv2d_operation() {
  return forward_operation(
      2, {"x=bf16[64,28,28,128] w=bf16[128,3,3,128] bias=f32[128] padding=1 activation=relu",
          "x=f16[64,224,224,3] w=f16[64,7,7,3] stride=2 padding=3",
          "x=bf16[64,56,56,96] w=bf16[96,7,7,1] bias=bf16[96] padding=3 groups=96",
          "x=bf16[64,28,28,256] w=bf16[256,3,3,8] padding=1 groups=32",
          "x=f32[8,28,28,64] w=f32[64,3,3,64] padding=1",
          "x=bf16[64,14,14,256] w=bf16[1024,1,1,256] residual=bf16[64,14,14,1024] "
          "norm_mean=bf16[1024] norm_variance=bf16[1024] norm_weight=bf16[1024] "
          "norm_bias=bf16[1024] activation=relu"});
}

Operation conv3d_operation() {
  return forward_operation(3, {"x=f16[2,16,32,32,64] w=f16[64,3,3,3,64] padding=1"});
}

Operation conv_data_grad_operation() {
  return with_problem(
      {.name = "conv_data_grad",
       .ports = {{"dy"}, {"w"}, {"out", Port::Role::Output}},
       .options = {{"input_size", Integers}},
       .check =
           [](Call& call) {
             check_types(call, "dy", "w");
             spatial_rank("dy", call["dy"].shape);
             spatial_rank("w", call["w"].shape);
             const int64_t groups = call.get<int64_t>("groups", 1);
             check_range("groups", groups, 1, 1 << 30);
             check_range("the number of channels of a group", call["w"].size(-1), 0, 1 << 30);
             check_result(call, call["dy"].dtype,
                          gradient_shape(call, "input_size", call["dy"].size(0),
                                         call["w"].size(-1) * groups));
             data_problem(call);
           },
       .samples = {"dy=bf16[64,28,28,128] w=bf16[128,3,3,128] input_size=28 padding=1",
                   "dy=bf16[64,28,28,128] w=bf16[128,3,3,128] input_size=56 stride=2 padding=1"}},
      data_problem);
}

Operation conv_weight_grad_operation() {
  return with_problem(
      {.name = "conv_weight_grad",
       .ports = {{"x"}, {"dy"}, {"out", Port::Role::Output}},
       .options = {{"kernel_size", Integers}},
       .check =
           [](Call& call) {
             check_types(call, "x", "dy");
             spatial_rank("x", call["x"].shape);
             spatial_rank("dy", call["dy"].shape);
             const int64_t channels = call["x"].size(-1);
             const int64_t filters = call["dy"].size(-1);
             check_result(call, call["x"].dtype,
                          gradient_shape(call, "kernel_size", filters,
                                         channels / groups_of(call, channels, filters)));
             weight_problem(call);
           },
       .samples = {"x=bf16[64,28,28,128] dy=bf16[64,28,28,128] kernel_size=3 padding=1",
                   "x=bf16[64,14,14,512] dy=bf16[64,14,14,512] kernel_size=3 padding=1 groups=32"}},
      weight_problem);
}

}  // namespace rocke
