#include "kernels/gemm/stacked.h"

#include <algorithm>

#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/gemm/candidates.h"
#include "kernels/gemm/sections.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

std::vector<TensorArg> checked_below(const Call& call) {
  std::vector<TensorArg> all;
  if (call.operation().name != "gemm") return all;
  const TensorArg& b = call["b"];
  for (size_t i = 0; i < kBelowNames.size(); ++i) {
    const std::string_view port = kBelowNames[i];
    const TensorArg* own = call.find(port);
    if (!own) continue;
    if (all.size() < i) fail("{} follows {}, and there is none.", port, kBelowNames[0]);
    require_float("a b with b_below", b.dtype);
    require_type(port, own->dtype, {b.dtype});
    Extents shape = b.shape;
    if (own->rank() == b.rank()) shape.end()[-2] = own->size(-2);
    if (own->shape != shape)
      fail("{} has shape {} and b has shape {}, but only their rows may differ.", port,
           shape_text(own->shape), shape_text(b.shape));
    for (const std::string_view other : {"b1", "scale_a", "scale_b", "a_columns"})
      if (call.has(other)) fail("b_below does not go with {}. Concatenate the matrices.", other);
    if (call.get<bool>("prepacked")) fail("b_below may be copied, so leave out prepacked.");
    all.push_back(*own);
  }
  return all;
}

Call add_stacking(Planner& planner, const Call& call) {
  std::vector<TensorArg> parts = checked_below(call);
  parts.insert(parts.begin(), call["b"]);
  Extents shape = parts[0].shape;
  for (const TensorArg& part : std::span(parts).subspan(1)) shape.end()[-2] += part.size(-2);
  // The copy is contiguous along the same axis as b, in aligned rows.
  const int inner = std::abs(parts[0].stride(-2)) < std::abs(parts[0].stride(-1)) ? -2 : -1;
  const int64_t length = shape.end()[inner];
  if (inner == -2) std::swap(shape.end()[-2], shape.back());
  shape.back() = round_up<int64_t>(length, kChunkBytes / bytes(parts[0].dtype));
  TensorArg whole = narrowed(planner.workspace(parts[0].dtype, shape), -1, 0, length);
  if (inner == -2) whole = with_axis_last(whole, -2);
  int64_t first = 0;
  for (const TensorArg& part : parts) {
    if (part.elements() > 0) add_copy(planner, part, narrowed(whole, -2, first, part.size(-2)));
    first += part.size(-2);
  }
  Call product = call;
  product.set("b", whole);
  for (const std::string_view port : kBelowNames) product.tensors[call.port_index(port)].reset();
  product.options[call.option_index("constant_b")].reset();
  return product;
}

std::string_view obstacle_to_stacking(const GemmProblem& problem, int depth) {
  if (problem.norm || problem.invariant || problem.a.dtype != problem.b.dtype)
    return "b_below is copied beside a norm or a narrow a, and under batch_invariant";
  const TensorArg* before = &problem.b;
  for (const TensorArg& each : problem.below) {
    if (each.elements() == 0 || before->elements() == 0 || before->shape[1] % depth != 0)
      return "a step would meet two of b and b_below";
    if (matrix_form(each).inner != matrix_form(problem.b).inner)
      return "b and b_below are not contiguous along the same axis";
    before = &each;
  }
  return "";
}

std::vector<Candidate> stacked_candidates(const Call& call, const GemmProblem& problem,
                                          const Machine& machine, int split_k) {
  Planner scratch(machine, 0);
  std::vector<Candidate> all = call.operation().candidates(add_stacking(scratch, call), machine);
  for (Candidate& each : all) {
    each.work.push_back(scratch.work_of_copies());
    each.settled = false;
  }
  if (problem.below.empty() || !obstacle_to_stacking(problem, 1).empty()) return all;
  std::vector<Candidate> joined = tiled_candidates(problem, machine, split_k);
  // A ranker would not see the copies.
  if (std::ranges::any_of(joined, [](const Candidate& each) { return each.settled; })) all.clear();
  std::ranges::move(joined, std::back_inserter(all));
  return all;
}

TileSource stacked_rows_of(const GemmParameters& p, int count, const Batch& batch, Value first_row,
                           Value first_step) {
  std::vector<TensorView> views = {matrix_at(p.b, batch)};
  for (int i = 1; i < count; ++i) {
    views.push_back(matrix_at(p.tensor(kBelowNames[i - 1]), batch));
    views.back().extents[0] = p.b.extents[0];
  }
  return [=](int row, Value step, Shape shape) {
    const Value k = (first_step ? first_step + step : step) * shape[1];
    TensorView own = views[0];
    Value start = step.builder->integer(0), end = start;
    for (size_t i = 1; i < views.size(); ++i) {
      end = end + views[i - 1].extents[1];
      own = select_view(k >= end, views[i], own);
      start = select(k >= end, end, start);
    }
    return own.window({first_row + row, k - start}, shape);
  };
}

}  // namespace rocke
