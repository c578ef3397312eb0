// Sum, mean, maximum and minimum over any axes. Each launch reduces one axis, or a long one to a
// few partial results, so the order of a sum is fixed.
#include <algorithm>
#include <cmath>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

enum class Reduction : uint8_t { Sum, Mean, Max, Min };
const std::vector<std::string_view> kNames = {"sum", "mean", "max", "min"};

void reduce_rows(RowKernel& rows) {
  const auto x = [&] { return rows.read("x"); };
  rows.fetch({"x"});
  switch (static_cast<Reduction>(rows.function_among(kNames))) {
    case Reduction::Sum: return rows.write_one("out", rows.sum(x));
    case Reduction::Mean:
      return rows.write_one(
          "out", map(rows.sum(x), [&](Value sum) { return sum / rows.number("count"); }));
    case Reduction::Max: return rows.write_one("out", rows.largest(x));
    case Reduction::Min:
      return rows.write_one("out", rows.reduce(rows.builder().real(HUGE_VAL), smaller, x));
  }
}

const Family& reduce_family() {
  static const Family family = row_family("reduce", reduce_rows);
  return family;
}

// `from` has the axes of `to`, then one or more that are reduced.
struct Problem {
  Reduction reduction;
  TensorArg from, to;
  double count = 1;
  bool invariant = false;

  RowJob first_stage(bool last = false) const {
    const bool mean = reduction == Reduction::Mean;
    const std::string_view function =
        kNames[static_cast<size_t>(mean && !last ? Reduction::Sum : reduction)];
    RowJob job{&reduce_family(), RowJob::Kind::Reduction, from.shape, std::string(function)};
    job.invariant = invariant;
    job.add("x", from);
    if (mean && last) job.add_real("count", count);
    return job;
  }
};

void add_stages(Planner& planner, Problem problem, Settings given) {
  for (bool last = false; !last; given = {}) {
    const RowConfig config = row_config(problem.first_stage(), planner.machine, given);
    check_range("split", config.split, 1, kMostSpans);
    last = config.split == 1 && problem.from.rank() == problem.to.rank() + 1;
    RowJob job = problem.first_stage(last);
    Extents shape = job.shape;
    shape.back() = config.split;
    const TensorArg results =
        last ? with_axis(problem.to, -1) : planner.workspace(DType::F32, shape);
    job.add_beside("out", results);
    add_rows(planner, job, config);
    problem.from = config.split > 1 ? results : without_axis(results, -1);
  }
}

Reduction reduction_of(const Call& call) {
  Reduction reduction = Reduction::Sum;
  Setting("function", reduction, kNames).read(call.get<std::string>("function", "sum"));
  return reduction;
}

std::vector<bool> reduced_axes(const Call& call) {
  const int rank = call["x"].rank();
  std::vector<bool> reduced(rank, !call.has("axis"));
  for (const int64_t given : call.get<Extents>("axis")) {
    const int axis = checked_axis(given, rank);
    if (reduced[axis]) fail("axis {} is named twice.", axis);
    reduced[axis] = true;
  }
  return reduced;
}

void check_reduce(Call& call) {
  const TensorArg& x = call["x"];
  require_float("x", x.dtype);
  const std::vector<bool> reduced = reduced_axes(call);
  const bool needs_one = reduction_of(call) >= Reduction::Max;
  Extents shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (reduced[axis] && needs_one && x.size(axis) == 0)
      fail("axis {} is empty, so it has no largest or smallest element.", axis);
    if (!reduced[axis] || call.get<bool>("keepdims"))
      shape.push_back(reduced[axis] ? 1 : x.size(axis));
  }
  require_float("the result", call.output("out", result_type(call, x.dtype), shape).dtype);
}

Problem problem_of(const Call& call) {
  const TensorArg& x = call["x"];
  const std::vector<bool> reduced = reduced_axes(call);
  Problem problem{reduction_of(call), x, call["out"]};
  problem.invariant = is_batch_invariant(call);
  std::vector<JointAxis> axes;
  for (int axis = x.rank(); axis-- > 0;) {
    if (!reduced[axis]) continue;
    axes.push_back({x.size(axis), {x.stride(axis)}});
    problem.count *= static_cast<double>(x.size(axis));
    problem.from = without_axis(problem.from, axis);
    if (call.get<bool>("keepdims")) problem.to = without_axis(problem.to, axis);
  }
  // Which axes join depends on the strides, so an invariant sum takes them one at a time.
  if (problem.invariant) {
    std::erase_if(axes, [](const JointAxis& axis) { return axis.size == 1; });
    std::ranges::reverse(axes);
  } else {
    std::ranges::stable_sort(axes, std::greater(),
                             [](const JointAxis& axis) { return std::abs(axis.strides[0]); });
    axes = folded(std::move(axes));
  }
  if (axes.empty() || problem.count == 0) axes = {{static_cast<int64_t>(problem.count), {0}}};
  for (const JointAxis& axis : axes) {
    problem.from.shape.push_back(axis.size);
    problem.from.strides.push_back(axis.strides[0]);
  }
  return problem;
}

}  // namespace

void add_sum_of_parts(Planner& planner, const TensorArg& from, const TensorArg& to) {
  add_stages(planner, {Reduction::Sum, with_axis_last(from, 0), to}, {});
}

Operation reduce_operation() {
  using enum OptionKind;
  return row_operation(
      {.name = "reduce",
       .ports = {{"x"}, {"out", Port::Role::Output}},
       .options = {{"function", Text},
                   {"axis", Integers},
                   {"keepdims", Flag},
                   {"out_dtype", Type},
                   kBatchInvariant},
       .check = check_reduce,
       .plan = [](const Call& call, const Settings& config,
                  Planner& planner) { add_stages(planner, problem_of(call), config); },
       .families = {&reduce_family()},
       .samples = {"x=bf16[32768,4096] function=mean axis=-1",
                   "x=f32[32768,4096] function=max axis=0"}},
      [](const Call& call) { return problem_of(call).first_stage(); });
}

}  // namespace rocke
