// The index of each row's largest element, as in NumPy: the first of equals, and NaN above all.
//
//   x        |   span 0   |   span 1   |   span 2   |    a workgroup each; a short row is one span
//                  |            |            |
//   partials   (key, index) (key, index) (key, index)    only if there are several spans
//                  '------------+------------'
//   out                       index                      the same kernel again, on the partials
//
// 1. In one pass, each thread keeps the best of its own elements, and that one's column. It meets
//    them in order, so only a strictly better one takes the place, or an earlier equal at an edge.
// 2. The threads of a row find the best of all.
// 3. Those that hold its equal find the least of their indices.
//
// Nothing is rounded, so every configuration gives the same answer.
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

// A type that the IR compares, and that keeps the elements' order.
DType key_type(DType element) {
  if (element == DType::TF32 || element == DType::E8M0 || element == DType::FP4E2M1X2)
    fail<TypeError>("x must hold floats, integers or bools, not {}.", numpy_name(element));
  if (is_float(element)) return element == DType::F64 ? DType::F64 : DType::F32;
  return bits(element) == 64 || element == DType::U32 ? DType::I64 : DType::I32;
}

Value as_key(Value x, DType element) {
  return element == DType::U64 ? x ^ INT64_MIN : convert(unpacked(x, element), key_type(element));
}

Value least_key(Builder& b, DType key) {
  return is_float(key) ? b.real(-HUGE_VAL, key)
                       : b.integer(key == DType::I64 ? INT64_MIN : INT32_MIN, key);
}

// Whether a is strictly above b. One NaN is not above another.
Value beats(Value a, Value b) { return a.type().is_float() ? equal(b, b) & ((a <= b) ^ 1) : a > b; }

void argmax(RowKernel& rows) {
  Builder& b = rows.builder();
  const DType element = rows.dtype("x");
  const bool of_partials = rows.has("indices");
  // If nothing beats the least key, the whole span equals it, and its first element is the answer.
  const Tile start = rows.each_row(least_key(b, key_type(element)));
  std::vector<Value> keys = start.chunks();
  std::vector<Value> places(keys.size(), b.integer(0, of_partials ? DType::I64 : DType::I32));
  rows.fetch({"x", "indices"});
  rows.sweep(
      [&] {
        const Tile x = map(rows.read_raw("x"), [&](Value run) { return as_key(run, element); });
        const Tile at = of_partials ? rows.read_raw("indices") : rows.columns();
        for (int slot = 0; slot < x.layout().slot_count(); ++slot) {
          const int row = place(x.layout().slots(), slot)[0];
          const Value key = x.slots(slot, 1);
          Value better = beats(key, keys[row]);
          if (rows.at_edges())
            better = better | ((beats(keys[row], key) ^ 1) & (at.slots(slot, 1) < places[row]));
          better = better & rows.inside(slot / x.width());
          keys[row] = select(better, key, keys[row]);
          places[row] = select(better, at.slots(slot, 1), places[row]);
        }
      },
      {&keys, &places});
  const Tile best = rows.combine_threads(
      {start.layout(), keys}, [](Value x, Value y) { return select(beats(y, x), y, x); });
  for (int row = 0; row < std::ssize(keys); ++row)
    places[row] = select(beats(best.slots(row, 1), keys[row]), of_partials ? INT64_MAX : INT32_MAX,
                         places[row]);
  const Tile first =
      rows.combine_threads({start.layout(), places}, [](Value x, Value y) { return min(x, y); });
  rows.write_one("out", map(first, [&](Value at) { return wide(at) + rows.span_start(); }));
  if (rows.has("keys")) rows.write_one("keys", best);
}

const Family& argmax_family() {
  static const Family family = row_family("argmax", argmax);
  return family;
}

// None if it is over all elements. As in NumPy, a scalar passes for an array of one element.
std::optional<int> searched_axis(const Call& call) {
  if (!call.has("axis")) return std::nullopt;
  const int rank = call["x"].rank();
  const int axis = checked_axis(call.get<int64_t>("axis"), std::max(rank, 1));
  return rank > 0 ? std::optional(axis) : std::nullopt;
}

void check_argmax(Call& call) {
  const TensorArg& x = call["x"];
  key_type(x.dtype);
  const std::optional<int> searched = searched_axis(call);
  Extents shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool reduced = searched.value_or(axis) == axis;
    if (reduced && x.size(axis) == 0) fail("axis {} is empty, so it has no largest element.", axis);
    if (!reduced || call.get<bool>("keepdims")) shape.push_back(reduced ? 1 : x.size(axis));
  }
  call.output("out", DType::I64, shape);
}

// x with the searched axis last. Over all elements that is one row in row-major order, which is a
// dense copy if no single stride steps through them.
TensorArg searched_rows(const Call& call, Planner& planner) {
  TensorArg x = call["x"];
  if (const std::optional<int> axis = searched_axis(call)) return with_axis_last(x, *axis);
  std::vector<JointAxis> axes;
  for (int axis = 0; axis < x.rank(); ++axis) axes.push_back({x.size(axis), {x.stride(axis)}});
  axes = folded(std::move(axes));
  if (axes.size() > 1) x = densified(planner, x);
  return {x.address, x.dtype, {x.elements()}, {axes.size() == 1 ? axes[0].strides[0] : 1}};
}

RowJob search_job(const TensorArg& x, RowJob::Kind kind = RowJob::Kind::Reduction) {
  RowJob job{&argmax_family(), kind, x.shape};
  job.effort = 2;
  job.add("x", x);
  return job;
}

void plan_argmax(const Call& call, const Settings& given, Planner& planner) {
  RowJob job = search_job(searched_rows(call, planner));
  const RowConfig config = row_config(job, planner.machine, given);
  check_range("split", config.split, 1, kMostSpans);
  TensorArg out = call["out"];
  if (const std::optional<int> axis = searched_axis(call))
    out = call.get<bool>("keepdims") ? with_axis_last(out, *axis) : with_axis(out, -1);
  else
    out = TensorArg::dense(out.dtype, {1}, out.address);
  if (config.split == 1) {
    job.add_beside("out", out);
    return add_rows(planner, job, config);
  }
  Extents shape = job.shape;
  shape.back() = config.split;
  const TensorArg keys = planner.workspace(key_type(call["x"].dtype), shape);
  const TensorArg indices = planner.workspace(DType::I64, shape);
  job.add_beside("out", indices);
  job.add_beside("keys", keys);
  add_rows(planner, job, config);
  RowJob last = search_job(keys, RowJob::Kind::Whole);
  last.add("indices", indices);
  last.add_beside("out", out);
  add_rows(planner, last);
}

}  // namespace

Operation argmax_operation() {
  return {
      .name = "argmax",
      .ports = {{"x"}, {"out", Port::Role::Output}},
      .options = {{"axis", OptionKind::Integer}, {"keepdims", OptionKind::Flag}},
      .check = check_argmax,
      .candidates =
          [](const Call& call, const Machine& machine) {
            Planner scratch(machine, 0);
            return row_candidates(search_job(searched_rows(call, scratch)), machine);
          },
      .plan = plan_argmax,
      .families = {&argmax_family()},
      .samples = {"x=bf16[32768,4096] axis=-1", "x=f32[16,128256] axis=-1",
                  "x=i32[4096,4096] axis=0"},
  };
}

}  // namespace rocke
