// Convolution and its two gradients. x is [batch, input..., channels], and w is
// [filters, taps..., channels of a group].
#include <algorithm>
#include <numeric>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/conv/problem.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using enum OptionKind;

std::vector<Candidate> candidates_of(const ConvProblem& problem, const Machine& machine) {
  std::vector<Candidate> all = implicit_candidates(problem, machine);
  for (Candidate& each : direct_candidates(problem, machine)) all.push_back(std::move(each));
  return all;
}

void add_conv(Planner& planner, const ConvProblem& problem, const ConvConfig& config) {
  if (!config.pixels) return add_implicit(planner, problem, config.loop);
  if (config.names_loop)
    fail(
        "pixels chooses the direct kernel, which has no other setting. Give it alone, or leave it "
        "out.");
  add_direct(planner, problem, *config.pixels);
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
  if (call.has("bias")) problem.bias = call["bias"];
  if (call.has("residual")) problem.residual = stretched(call["residual"], problem.y.shape);
  problem.activation = tile::parse_activation(call.get<std::string>("activation", "none"));
  return problem;
}

Operation with_problem(Operation op, ConvProblem (*problem)(const Call&)) {
  op.options = with_window_options(std::move(op.options));
  op.options.insert(op.options.end(), {{"groups", Integer}, {"out_dtype", Type}});
  op.flops = [problem](const Call& call) { return 2 * problem(call).multiply_adds(); };
  op.families = {&conv_implicit_family(), &conv_direct_family()};
  if (op.plan) return op;
  op.candidates = [problem](const Call& call, const Machine& machine) {
    return candidates_of(problem(call), machine);
  };
  op.plan = [problem](const Call& call, const Settings& config, Planner& planner) {
    const ConvProblem made = problem(call);
    made.gradient&& made.patches.pixels() == 0 ? add_clear(planner, made.w)
                                               : add_conv(planner, made, config.as<ConvConfig>());
  };
  return op;
}

Operation forward_operation(int rank, std::vector<std::string> samples) {
  const auto check = [rank](Call& call) {
    check_types(call, "x", "w");
    const TensorArg& x = require_rank(
        call, "x", rank + 2, format("[N, {}, C]", std::array{"W", "H, W", "D, H, W"}[rank - 1]));
    const Extents shape =
        checked_problem(call, x, call["w"]).patches.result_shape(call["w"].size(0));
    require_shape(call, "bias", {shape.back()});
    for (const std::string_view name : {"bias", "residual"})
      require_float_broadcast(call, name, shape);
    check_result(call, x.dtype, shape);
    forward_problem(call);
  };
  return with_problem({.name = format("conv{}d", rank),
                       .ports = {{"x"},
                                 {"w"},
                                 {.name = "bias", .optional = true},
                                 {.name = "residual", .optional = true, .in_place = true},
                                 {"out", Port::Role::Output}},
                       .options = {{"activation", Text}},
                       .check = check,
                       .samples = std::move(samples)},
                      forward_problem);
}

// The convolution that a gradient belongs to.
ConvProblem gradient_problem(const Call& call, const TensorArg& x, const TensorArg& w) {
  ConvProblem problem = checked_problem(call, x, w);
  require_shape(call, "dy", problem.patches.result_shape(w.size(0)));
  problem.y = call["dy"];
  return problem;
}

ConvProblem weight_problem(const Call& call) {
  ConvProblem problem = gradient_problem(call, call["x"], call["out"]);
  problem.gradient = true;
  return problem;
}

ConvProblem data_problem(const Call& call) {
  return gradient_problem(call, call["out"], call["w"]);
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

// Inputs a stride apart are reached by the same taps, so each such phase of the data gradient is a
// convolution of dy, with stride 1 and those taps reversed. No product meets an inserted zero.
std::vector<ConvProblem> phases_of(const ConvProblem& forward) {
  constexpr size_t kMostPhases = 4096;
  const int last = forward.w.rank() - 1;
  std::vector<int> order(last + 1);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[1], order[last]);
  std::vector<ConvProblem> phases = {
      {{forward.y, {}}, permuted(forward.w, order), forward.patches.x}};
  for (int i = 0; i < std::ssize(forward.patches.axes); ++i) {
    const PatchAxis& axis = forward.patches.axes[i];
    const int64_t in = forward.patches.x.size(i + 1);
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

void plan_data_gradient(const Call& call, const Settings& config, Planner& planner) {
  ConvProblem forward = data_problem(call);
  if (forward.y.elements() == 0) return add_clear(planner, call["out"]);
  forward.y = with_contiguous_channels(planner, forward.y);
  const std::vector<ConvProblem> phases = phases_of(forward);
  int64_t reached = 0;
  for (const ConvProblem& phase : phases) reached += phase.y.elements();
  if (reached < call["out"].elements()) add_clear(planner, call["out"]);
  for (const ConvProblem& phase : phases) add_conv(planner, phase, config.as<ConvConfig>());
}

// Those that run every phase, with the work of all.
std::vector<Candidate> data_gradient_candidates(const Call& call, const Machine& machine) {
  const std::vector<ConvProblem> phases = phases_of(data_problem(call));
  if (phases.empty() || call["dy"].elements() == 0)
    return {{Settings::of(ConvConfig{.pixels = 1})}};
  std::vector<Candidate> all = candidates_of(phases[0], machine);
  for (const ConvProblem& phase : std::span(phases).subspan(1)) {
    const std::vector<Candidate> own = candidates_of(phase, machine);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].work.insert(all[i].work.end(), own.at(i).work.begin(), own[i].work.end());
      if (all[i].obstacle.empty()) all[i].obstacle = own[i].obstacle;
    }
  }
  return all;
}

}  // namespace

std::vector<Setting> settings_of(ConvConfig& config) {
  std::vector<Setting> all = settings_of(config.loop);
  for (Setting& each : all)
    each.read = [&config, read = each.read](std::string_view text) {
      config.names_loop = true;
      read(text);
    };
  all.emplace_back(
      "pixels", [&config] { return config.pixels ? format("{}", *config.pixels) : ""; },
      [&config](std::string_view text) { Setting("pixels", config.pixels.emplace()).read(text); });
  return all;
}

ConvEpilogue ConvEpilogue::of(const ConvProblem& problem, const TensorArg& result) {
  ConvEpilogue made{result.dtype, problem.bias.has_value(), problem.residual.has_value()};
  if (problem.bias) made.bias_dtype = problem.bias->dtype;
  if (problem.residual) made.residual_dtype = problem.residual->dtype;
  made.activation = problem.activation;
  return made;
}

void ConvEpilogue::add_to(Signature& signature) const {
  for (const DType type : {result_dtype, bias_dtype, residual_dtype})
    require_float("a type of the result", type);
  signature.tensor("result", result_dtype);
  if (bias) signature.tensor("bias", bias_dtype);
  if (residual) signature.tensor("residual", residual_dtype);
}

Operation conv1d_operation() {
  return forward_operation(1, {"x=bf16[8,4096,512] w=bf16[512,4,1] bias=bf16[512] groups=512 "
                               "padding=[3,0] activation=silu"});
}

Operation conv2d_operation() {
  return forward_operation(
      2, {"x=bf16[64,28,28,128] w=bf16[128,3,3,128] bias=f32[128] padding=1 activation=relu",
          "x=f16[64,224,224,3] w=f16[64,7,7,3] stride=2 padding=3"});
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
       .candidates = data_gradient_candidates,
       .plan = plan_data_gradient,
       .samples = {"dy=bf16[64,28,28,128] w=bf16[128,3,3,128] input_size=28 padding=1"}},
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
       .samples = {"x=bf16[64,28,28,128] dy=bf16[64,28,28,128] kernel_size=3 padding=1"}},
      weight_problem);
}

}  // namespace rocke
