#include "ops/gemm.h"

#include <algorithm>

#include "dispatch/gemm.h"
#include "support/error.h"

namespace rocke {
namespace {

using tile::MatrixArgument;

void check(const GemmCall& call) {
  const auto is_half = [](DType type) { return type == DType::F16 || type == DType::BF16; };
  if (call.a.dtype != call.b.dtype || !is_half(call.a.dtype))
    fail<TypeError>("gemm: a and b must be both float16 or both bfloat16, not {} and {}.",
                    numpy_name(call.a.dtype), numpy_name(call.b.dtype));
  const auto check_float = [&](std::string_view what, DType type) {
    if (!is_half(type) && type != DType::F32)
      fail<TypeError>("gemm: {} must be float16, bfloat16 or float32, not {}.", what, numpy_name(type));
  };
  check_float("the result", call.out.dtype);
  const Extents shape = gemm_shape(call.a, call.b);
  if (call.out.shape != shape)
    fail("gemm: out has shape {}, but the product has shape {}.", shape_text(call.out.shape),
         shape_text(shape));
  if (!call.bias) return;
  check_float("bias", call.bias->dtype);
  if (broadcast_shapes(call.bias->shape, shape) != shape)
    fail("gemm: bias has shape {}, which does not broadcast to the product's {}.",
         shape_text(call.bias->shape), shape_text(shape));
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

Repeated as_problem(const GemmCall& call) {
  const Extents& shape = call.out.shape;
  const size_t rank = shape.size() - 2;
  std::vector<JointAxis> axes(rank);
  const auto matrix = [&](const Tensor& tensor, int64_t rows, int64_t columns) {
    const Extents strides = broadcast_strides(tensor, shape);
    for (size_t i = 0; i < rank; ++i) {
      axes[i].size = shape[i];
      axes[i].strides.push_back(strides[i]);
    }
    return MatrixArgument{tensor.address, tensor.dtype, {rows, columns}, {strides[rank], strides[rank + 1]}};
  };
  const int64_t m = shape[rank];
  const int64_t n = shape[rank + 1];
  const int64_t k = call.a.shape.back();
  GemmProblem problem{matrix(call.a, m, k), matrix(call.b, k, n).transposed(), matrix(call.out, m, n)};
  if (call.bias) problem.bias = matrix(*call.bias, m, n);
  problem.alpha = call.alpha;
  problem.beta = call.beta;
  problem.activation = call.activation;

  axes = folded(std::move(axes));
  fold_into_rows(problem, axes);
  for (int axis = 0; problem.bias && axis < 2; ++axis)
    if (problem.bias->strides[axis] == 0) problem.bias->shape[axis] = 1;
  std::ranges::stable_sort(axes, {}, &JointAxis::size);
  for (int axis = 1; axis >= 0 && !axes.empty(); --axis, axes.pop_back()) {
    problem.batches[axis] = axes.back().size;
    size_t index = 0;
    for (MatrixArgument* each : matrices_of(problem)) each->batch_strides[axis] = axes.back().strides[index++];
  }
  return {problem, std::move(axes)};
}

GemmSpec choose(const GemmCall& call, const GemmProblem& problem, const Target& target, int units) {
  return call.config ? gemm_spec_for(problem, *call.config) : dispatch_gemm(problem, target, units);
}

void launch(OpContext& context, const GemmCall& call, const GemmProblem& problem) {
  // Never destroyed: by then a driver may have been unloaded.
  static auto& kernels = *new KernelTable<GemmPlan>(plan_gemm, build_gemm);
  Device& device = context.device();
  const Target& gpu = target(device.info().arch);
  auto& [plan, kernel] = kernels.get(choose(call, problem, gpu, device.info().compute_units), gpu);
  const std::shared_ptr<Function> function = kernel.on(device);
  LaunchPlan launch = plan_gemm_launch(plan, problem);
  if (plan.spec.config.persistent)
    launch.grid.x = std::min(launch.grid.x, function->resident_clusters(launch) * launch.cluster.x);
  context.launch(*function, std::move(launch));
}

void launch_each(OpContext& context, const GemmCall& call, GemmProblem problem,
                 std::span<const JointAxis> axes) {
  if (axes.empty()) return launch(context, call, problem.normalized());
  for (int64_t i = 0; i < axes[0].size; ++i) {
    launch_each(context, call, problem, axes.subspan(1));
    size_t index = 0;
    for (MatrixArgument* each : matrices_of(problem))
      each->address += axes[0].strides[index++] * bytes(each->dtype);
  }
}

}  // namespace

Extents gemm_shape(const Tensor& a, const Tensor& b) {
  const auto refuse = [&](std::string_view why) {
    fail("gemm: a has shape {} and b has shape {}, but {}.", shape_text(a.shape), shape_text(b.shape), why);
  };
  if (a.shape.size() < 2 || b.shape.size() < 2)
    refuse("each needs at least two axes. Give a vector an axis of length 1");
  const std::span left(a.shape), right(b.shape);
  if (left.back() != right.last(2)[0]) refuse("a's columns and b's rows must be as many");
  auto shape = broadcast_shapes(left.first(left.size() - 2), right.first(right.size() - 2));
  if (!shape) refuse("their leading axes do not broadcast");
  Extents extents = std::move(shape).value_or(Extents());
  extents.insert(extents.end(), {left.last(2)[0], right.back()});
  return extents;
}

void gemm(OpContext& context, GemmCall call) {
  check(call);
  if (std::ranges::count(call.out.shape, 0) > 0) return;
  check_apart(call.out, "out", call.a, "a");
  check_apart(call.out, "out", call.b, "b");
  if (call.bias) {
    // Each element is read by the workgroup that then writes it.
    const bool same = call.bias->address == call.out.address && call.bias->dtype == call.out.dtype &&
                      call.bias->shape == call.out.shape && call.bias->strides == call.out.strides;
    if (!same) check_apart(call.out, "out", *call.bias, "bias");
    call.bias = context.bind(*call.bias, Access::Read, "bias");
  }
  call.a = context.bind(call.a, Access::Read, "a");
  call.b = context.bind(call.b, Access::Read, "b");
  call.out = context.bind(call.out, call.beta == 0 ? Access::Write : Access::ReadWrite, "out");
  const auto [problem, axes] = as_problem(call);
  launch_each(context, call, problem, axes);
}

KernelChoice explain_gemm(const GemmCall& call, const Target& target, int compute_units) {
  check(call);
  const GemmProblem problem = as_problem(call).problem.normalized();
  const GemmSpec spec = choose(call, problem, target, compute_units);
  return {to_string(spec.config),
          call.config ? "the caller's configuration" : explain_gemm(problem, target, compute_units),
          build_gemm(plan_gemm(spec, target))};
}

}  // namespace rocke
