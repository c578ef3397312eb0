#include "kernels/gemm/problem.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
using namespace tile;

GemmProblem GemmProblem::normalized() const {
  if (std::max({m(), n(), k()}) > kMaxExtent)
    fail("M, N and K are {}, {} and {}; each may be at most {}.", m(), n(), k(), kMaxExtent);
  GemmProblem tidy = *this;
  if (m() > 1 && n() > 1 && c.form().inner == 0) {
    std::swap(tidy.a, tidy.b);
    tidy.c = c.transposed();
    if (bias) tidy.bias = bias->transposed();
  }
  for (MatrixArgument* matrix : {&tidy.a, &tidy.b, &tidy.c}) *matrix = matrix->tidied(1);
  if (tidy.bias) tidy.bias = tidy.bias->tidied(1);
  return tidy;
}

GemmSpec gemm_spec_for(const GemmProblem& problem, GemmConfig config) {
  const auto of = [](const MatrixArgument& matrix) {
    return GemmMatrix{matrix.dtype, matrix.form()};
  };
  GemmForm form{of(problem.a), of(problem.b), of(problem.c)};
  if (problem.bias)
    form.bias = {of(*problem.bias), {problem.bias->shape[0] > 1, problem.bias->shape[1] > 1}};
  form.alpha = problem.alpha != 1;
  form.beta = problem.beta != 0;
  form.activation = problem.activation;
  form.batched = problem.batches[0] > 1 || problem.batches[1] > 1;

  if (config.pipeline.engine == CopyEngine::Tma) {
    if (!problem.a.fits_tma() || !problem.b.fits_tma())
      fail(
          "TMA needs a and b not empty, contiguous along one axis, and with addresses and "
          "other strides that are positive multiples of 16 bytes. Use another configuration.");
    // TMA assumes no more than that, so one kernel serves all of them.
    for (MemoryForm* memory : {&form.a.memory, &form.b.memory}) *memory = {memory->inner};
  }
  if (config.store == StorePath::Tma && (!problem.c.fits_tma() || form.c.memory.inner != 1))
    config.store = StorePath::Direct;
  // HIP cannot launch 2^32 threads along an axis.
  config.persistent |= gemm_workgroups(problem, config) >= (int64_t{1} << 32) / kMaxBlockSize;
  return {"", config, form};
}

int64_t gemm_workgroups(const GemmProblem& problem, const GemmConfig& config) {
  const auto tiles = [](int64_t extent, int64_t side) {
    return ceil_div(extent, std::max<int64_t>(side, 1));
  };
  const int64_t cluster = std::clamp(config.pipeline.cluster, 1, 8);
  int64_t total = tiles(problem.m(), config.tile[0] * cluster) * cluster;
  for (const int64_t factor :
       {tiles(problem.n(), config.tile[1]), problem.batches[0], problem.batches[1]})
    if (__builtin_mul_overflow(total, factor, &total)) return INT64_MAX;
  return total;
}

LaunchPlan plan_gemm_launch(const GemmPlan& plan, const GemmProblem& problem) {
  const GemmConfig& config = plan.spec.config;
  const GemmForm& form = plan.spec.form;
  ensure(form.arguments == GemmArguments::Strided, "only strided arguments are planned");
  LaunchPlan launch = plan.loop.launch(gemm_workgroups(problem, config));
  std::vector<Argument>& arguments = launch.arguments;
  arguments.reserve(32);
  const auto add = [&](auto value) { arguments.emplace_back(Scalar::of(value)); };
  for (const int64_t extent : {problem.m(), problem.n(), problem.k()})
    add(static_cast<int32_t>(extent));
  if (form.batched) {
    add(static_cast<int32_t>(problem.batches[0] * problem.batches[1]));
    add(static_cast<int32_t>(problem.batches[1]));
  }
  if (form.alpha) add(problem.alpha);
  if (form.beta) add(problem.beta);
  const auto add_matrix = [&](const MatrixArgument& matrix) {
    arguments.emplace_back(Pointer{matrix.address});
    for (const int64_t stride : matrix.strides) add(stride);
    for (size_t axis = 0; form.batched && axis < 2; ++axis) add(matrix.batch_strides[axis]);
  };
  for (const int side : {0, 1}) {
    const MatrixArgument& matrix = side == 0 ? problem.a : problem.b;
    add_matrix(matrix);
    if (config.pipeline.engine == CopyEngine::Tma)
      arguments.emplace_back(plan.loop.tensor_map(side, matrix, problem.batches));
  }
  add_matrix(problem.c);
  if (config.store == StorePath::Tma)
    arguments.emplace_back(plan.loop.tensor_map(2, problem.c, problem.batches));
  if (problem.bias) add_matrix(*problem.bias);
  return launch;
}

}  // namespace rocke
