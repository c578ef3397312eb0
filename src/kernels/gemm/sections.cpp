#include "kernels/gemm/sections.h"

#include <algorithm>

namespace rocke {

using namespace tile;

namespace {

// Also of tensor maps, and of values that are not there.
Value select_any(Value condition, Value yes, Value no) {
  if (!no) return no;
  return no.type() == ir::Type::tensor_map()
             ? no.builder->op(ir::opcode("select_map"), {condition, yes, no})
             : select(condition, yes, no);
}

}  // namespace

TensorView select_view(Value condition, const TensorView& yes, TensorView no) {
  no.base = select_any(condition, yes.base, no.base);
  no.map = select_any(condition, yes.map, no.map);
  for (int axis = 0; axis < no.rank(); ++axis) {
    no.strides[axis] = select_any(condition, yes.strides[axis], no.strides[axis]);
    no.extents[axis] = select_any(condition, yes.extents[axis], no.extents[axis]);
  }
  return no;
}

std::string_view obstacle_to_joining(const GemmProblem& problem, const Target& target) {
  const std::vector<GemmPart> parts = problem.parts();
  const auto& scale = problem.blocks[kScaleB];
  if (problem.nested != Nested::None || problem.blocks[kZeroB] || (scale && scale->block[1] > 0) ||
      needs_rescue(problem, target))
    return "they are quantised";
  if (problem.gated && (parts.size() != 2 || parts[0].b.shape[0] != parts[1].b.shape[0]))
    return "they are not the gate and the values";
  if (problem.n() > kMaxExtent - std::ssize(parts) * kMaxTileExtent) return "they are too wide";
  const auto kind = [](const TensorArg& matrix, bool is_bias) {
    return std::tuple(matrix.dtype, matrix_form(matrix).inner, is_bias && matrix.shape[0] > 1,
                      is_bias && matrix.shape[1] > 1);
  };
  const std::optional<TensorArg> bias = problem.any_bias();
  for (const GemmPart& part : parts) {
    if (kind(part.b, false) != kind(problem.b, false))
      return "they are not contiguous along the same axis";
    if (part.bias && bias && kind(*part.bias, true) != kind(*bias, true))
      return "their biases differ in type or shape";
    // Launched apart, a matrix with no bias has another epilogue, which rounds otherwise.
    if (problem.invariant && bias && !part.bias)
      return "under batch_invariant, only some have a bias";
  }
  return "";
}

void add_section_arguments(NamedArguments& arguments, const GemmProblem& problem) {
  const std::vector<GemmPart> parts = problem.parts();
  const std::optional<TensorArg> bias = problem.any_bias();
  TensorArg c = problem.c;
  int64_t end = 0, biased = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const SectionNames names(static_cast<int>(i), problem.side_of_more);
    c.shape[problem.side_of_more] = end += parts[i].b.shape[0];
    arguments.set(names.matrix, parts[i].b).set(names.end, end).set(names.c, c);
    if (bias) arguments.set(names.bias, parts[i].bias.value_or(*bias));
    biased |= int64_t{parts[i].bias.has_value()} << i;
  }
  arguments.set("biased", biased);
}

Point padded_extents(const GemmParameters& p, Shape size) {
  Point extents = {p.m, p.n};
  if (!p.cuts_tiles) return extents;
  const int axis = p.section_axis;
  extents[axis] = p.m.builder->integer(0);
  for (const GemmSection& each : p.sections)
    extents[axis] = extents[axis] + ir::ceil_div(each.end - each.start, size[axis]) * size[axis];
  return extents;
}

GemmTile tile_in_section(const GemmParameters& p, Shape size, const Point& padded,
                         const Batch& batch) {
  GemmTile job{padded, batch, p.m};
  if (!p.cuts_tiles) return job;
  const int axis = p.section_axis;
  GemmSection own = p.sections[0];
  Value first = p.m.builder->integer(0);  // of section i, as it is padded
  for (size_t i = 1; i < p.sections.size(); ++i) {
    const GemmSection &before = p.sections[i - 1], &next = p.sections[i];
    first = first + ir::ceil_div(before.end - before.start, size[axis]) * size[axis];
    const Value reached = padded[axis] >= first;
    const auto move_on = [&](Value& value, Value later) {
      value = select_any(reached, later, value);
    };
    own.matrix = select_view(reached, next.matrix, own.matrix);
    own.bias = select_view(reached, next.bias, own.bias);
    move_on(own.c_map, next.c_map);
    move_on(own.start, next.start);
    move_on(own.end, next.end);
    move_on(job.origin[axis], padded[axis] - first + next.start);
  }
  job.section = own;
  job.limits[axis] = own.end;
  return job;
}

}  // namespace rocke
