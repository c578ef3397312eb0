// The op: out = activation(alpha a b + beta out + bias), for a[..., M, K] and b[..., K, N].
#include <algorithm>

#include "kernels/broadcast.h"
#include "kernels/gemm/candidates.h"
#include "kernels/memo.h"
#include "support/error.h"

namespace rocke {

const Family& gemm_family() {
  static const Family family{"gemm", [](std::string_view spec, const Target& target) {
                               return build_gemm(plan_gemm(parse_spec<GemmSpec>(spec), target));
                             }};
  return family;
}

namespace {

using tile::MatrixArgument;

// The leading axes broadcast as in NumPy.
Extents product_shape(const TensorArg& a, const TensorArg& b) {
  const auto refuse = [&](std::string_view why) {
    fail("a has shape {} and b has shape {}, but {}.", shape_text(a.shape), shape_text(b.shape),
         why);
  };
  if (a.rank() < 2 || b.rank() < 2)
    refuse("each needs at least two axes. Give a vector an axis of length 1");
  if (a.size(-1) != b.size(-2)) refuse("a's columns and b's rows must be as many");
  auto shape = broadcast_shapes(std::span(a.shape).first(a.rank() - 2),
                                std::span(b.shape).first(b.rank() - 2));
  if (!shape) refuse("their leading axes do not broadcast");
  Extents extents = std::move(shape).value_or(Extents());
  extents.insert(extents.end(), {a.size(-2), b.size(-1)});
  return extents;
}

void check(Call& call) {
  const TensorArg& a = call["a"];
  const TensorArg& b = call["b"];
  const auto is_half = [](DType type) { return type == DType::F16 || type == DType::BF16; };
  if (a.dtype != b.dtype || !is_half(a.dtype))
    fail<TypeError>("a and b must be both float16 or both bfloat16, not {} and {}.",
                    numpy_name(a.dtype), numpy_name(b.dtype));
  const auto check_float = [&](std::string_view what, DType type) {
    if (!is_half(type) && type != DType::F32)
      fail<TypeError>("{} must be float16, bfloat16 or float32, not {}.", what, numpy_name(type));
  };
  if (call.get<double>("beta") != 0 && !call.has("out"))
    fail("beta scales what out holds, so it needs out=.");
  tile::parse_activation(call.get<std::string>("activation", "none"));
  const Extents shape = product_shape(a, b);
  check_float(
      "the result",
      call.output("out", call.get("out_dtype", a.dtype), shape, call.has("out_dtype")).dtype);
  const TensorArg* bias = call.find("bias");
  if (!bias) return;
  check_float("bias", bias->dtype);
  if (broadcast_shapes(bias->shape, shape) != shape)
    fail("bias has shape {}, which does not broadcast to the product's {}.",
         shape_text(bias->shape), shape_text(shape));
}

// A call as one problem, repeated over any batch axes beyond the two that a kernel has.
struct Repeated {
  GemmProblem problem;
  std::vector<JointAxis> axes;  // with the strides of a, b, c and any bias
};

std::vector<MatrixArgument*> matrices_of(GemmProblem& problem) {
  std::vector<MatrixArgument*> all = {&problem.a, &problem.b, &problem.c};
  if (problem.bias) all.push_back(&*problem.bias);
  return all;
}

// Matrices stacked on one b are one tall matrix, which wastes less of each tile.
void fold_into_rows(GemmProblem& problem, std::vector<JointAxis>& axes) {
  if (axes.empty()) return;
  const JointAxis& last = axes.back();
  const int64_t rows = problem.m();
  if (last.strides[1] != 0 || last.size > tile::kMaxExtent / std::max<int64_t>(rows, 1)) return;
  const std::vector<MatrixArgument*> matrices = matrices_of(problem);
  for (size_t i = 0; rows != 1 && i < matrices.size(); ++i)
    if (i != 1 && last.strides[i] != matrices[i]->strides[0] * rows) return;
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (i == 1) continue;
    if (rows == 1) matrices[i]->strides[0] = last.strides[i];
    matrices[i]->shape[0] = rows * last.size;
  }
  axes.pop_back();
}

Repeated as_problem(const Call& call) {
  const Extents& shape = call["out"].shape;
  const size_t rank = shape.size() - 2;
  std::vector<JointAxis> axes(rank);
  const auto matrix = [&](const TensorArg& tensor, int64_t rows, int64_t columns) {
    const Extents strides = broadcast_strides(tensor, shape);
    for (size_t i = 0; i < rank; ++i) {
      axes[i].size = shape[i];
      axes[i].strides.push_back(strides[i]);
    }
    return MatrixArgument{
        tensor.address, tensor.dtype, {rows, columns}, {strides[rank], strides[rank + 1]}};
  };
  const int64_t m = shape[rank];
  const int64_t n = shape[rank + 1];
  const int64_t k = call["a"].shape.back();
  GemmProblem problem{matrix(call["a"], m, k), matrix(call["b"], k, n).transposed(),
                      matrix(call["out"], m, n)};
  if (call.has("bias")) problem.bias = matrix(call["bias"], m, n);
  problem.alpha = static_cast<float>(call.get("alpha", 1.0));
  problem.beta = static_cast<float>(call.get("beta", 0.0));
  problem.activation = tile::parse_activation(call.get<std::string>("activation", "none"));

  axes = folded(std::move(axes));
  fold_into_rows(problem, axes);
  for (int axis = 0; problem.bias && axis < 2; ++axis)
    if (problem.bias->strides[axis] == 0) problem.bias->shape[axis] = 1;
  std::ranges::stable_sort(axes, {}, &JointAxis::size);
  for (int axis = 1; axis >= 0 && !axes.empty(); --axis, axes.pop_back()) {
    problem.batches[axis] = axes.back().size;
    size_t index = 0;
    for (MatrixArgument* each : matrices_of(problem))
      each->batch_strides[axis] = axes.back().strides[index++];
  }
  return {problem, std::move(axes)};
}

void add_launches(Planner& planner, const GemmConfig& config, GemmProblem problem,
                  std::span<const JointAxis> axes) {
  if (axes.empty()) {
    static Memo<GemmPlan> plans;
    problem = problem.normalized();
    const GemmSpec spec = gemm_spec_for(problem, config);
    const std::string text = spec_text(spec);
    const Target& target = planner.machine.target;
    const auto plan = plans.get(text, target, [&] { return plan_gemm(spec, target); });
    planner.add({&gemm_family(), text, plan_gemm_launch(*plan, problem), spec.config.persistent});
    return;
  }
  for (int64_t i = 0; i < axes[0].size; ++i) {
    add_launches(planner, config, problem, axes.subspan(1));
    size_t index = 0;
    for (MatrixArgument* each : matrices_of(problem))
      each->address += axes[0].strides[index++] * bytes(each->dtype);
  }
}

void plan(const Call& call, std::string_view config, Planner& planner) {
  constexpr int64_t kMostLaunches = 4096;
  const auto [problem, axes] = as_problem(call);
  int64_t launches = 1;
  for (const JointAxis& axis : axes) launches *= axis.size;
  if (launches > kMostLaunches)
    fail(
        "its batch axes are so scattered that it would take {} launches; the limit is {}. Pass "
        "dense copies.",
        launches, kMostLaunches);
  add_launches(planner, parse_spec<GemmConfig>(config), problem, axes);
}

}  // namespace

const Operation& gemm_operation() {
  using enum OptionKind;
  static const Operation op{
      .name = "gemm",
      .ports = {{"a"},
                {"b"},
                {"out", Port::Role::Output},
                {.name = "bias", .optional = true, .in_place = true}},
      .options = {{"out_dtype", Type}, {"alpha", Real}, {"beta", Real}, {"activation", Text}},
      .check = check,
      .candidates =
          [](const Call& call, const Machine& machine) {
            return gemm_candidates(as_problem(call).problem.normalized(), machine);
          },
      .plan = plan,
      .flops =
          [](const Call& call) {
            return 2.0 * static_cast<double>(call["out"].elements()) *
                   static_cast<double>(call["a"].size(-1));
          },
      .samples = {"a=f16[4096,4096] b=f16[4096,4096]/[1,4096]",
                  "a=bf16[3,67,33] b=bf16[3,33,129] bias=f32[129] alpha=2 activation=gelu"},
  };
  return op;
}

}  // namespace rocke
