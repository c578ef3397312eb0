#include "kernels/conv/images.h"

#include <algorithm>

#include "ir/math.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "tile/widen.h"

namespace rocke {

using namespace tile;

Images::Images(const Parameters& p, const std::string& name, const std::string& like)
    : base_(p[name]) {
  const std::string& shape = like.empty() ? name : like;
  for (int axis = 0; axis < 3; ++axis) {
    extents[axis] = p[of_axis(shape + "_size", axis)];
    strides[axis] = p[of_axis(shape + "_step", axis)];
  }
  if (base_.builder->target()->has(Feature::BufferLoads))
    buffer_ = base_.builder->op(Opcode::Buffer, {base_, p[shape + "_span"] * bytes(dtype())});
}

Value Images::has(int axis, Value index) const {
  return base_.builder->op(Opcode::CmpUlt, {index, extents[axis]});
}

Value Images::anchor(Value offset) const {
  return buffer_ ? offset * bytes(dtype()) : offset_by(base_, offset);
}

Place Images::place(Offset offset, Value inside) const {
  if (!buffer_) return {offset.anchor, wide(offset.further) * bytes(dtype()), inside};
  return {buffer_, select(inside, offset.anchor + offset.further * bytes(dtype()), INT32_MIN)};
}

Value Images::words(Offset offset, Value inside, int count) const {
  const Place from = place(offset, inside);
  const int size = count * bytes(dtype());
  const int each = std::min(size, kChunkBytes);
  if (!buffer_)
    return bitcast(read_if(inside, advance(from.memory, from.offset), count),
                   ir::Type::vector(DType::I32, size / 4));
  std::vector<Value> parts;
  for (int at = 0; at < size; at += each)
    parts.push_back(base_.builder->op(Opcode::BufferLoad, {buffer_, from.offset + at}, {},
                                      ir::Type::vector(DType::I32, each / 4)));
  return ir::pack(parts);
}

Value Images::read(Offset offset, Value inside, int count) const {
  return floats_in(words(offset, inside, count), dtype());
}

void Images::write(Offset offset, Value inside, Value values) const {
  const Place to = place(offset, inside);
  // Or the sums would be finished inside the store's branch, one store's at a time.
  if (!buffer_) values = ir::each(Opcode::Opaque, values);
  values = convert(values, dtype());
  if (!buffer_) return write_if(inside, advance(to.memory, to.offset), values);
  const int each = std::min<int>(values.type().count, kChunkBytes / bytes(dtype()));
  for (int first = 0; first < values.type().count; first += each)
    base_.builder->op(Opcode::BufferStore,
                      {buffer_, to.offset + first * bytes(dtype()), slice(values, first, each)});
}

std::string_view obstacle_to_images(const ConvProblem& problem) {
  if (problem.patches.axes.size() > 2) return "it takes one or two spatial axes";
  if (problem.patches.x.elements() == 0) return "it takes no empty x";
  const int residual = problem.residual ? bytes(problem.residual->dtype) : 0;
  for (const TensorArg* tensor : {&problem.patches.x, &problem.y})
    if (tensor->elements() > INT32_MAX / std::max(bytes(tensor->dtype), residual))
      return "it takes tensors under 2 GiB";
  return "";
}

ConvProblem over_images(const ConvProblem& problem) {
  return problem.patches.axes.size() == 1 ? problem.with_unit_axis(1) : problem;
}

Signature images_signature(ConvPass pass, DType dtype, const ConvEpilogue& epilogue) {
  if (pass == ConvPass::Weights && epilogue != ConvEpilogue{DType::F32})
    fail("the parts of a weight gradient are plain float32.");
  Signature signature;
  signature.tensor("input", dtype).tensor("other", dtype);
  epilogue.add_to(signature);
  for (const std::string name : {"input", pass == ConvPass::Weights ? "other" : "result"}) {
    signature.integers({name + "_span"});
    for (int axis = 0; axis < 3; ++axis)
      signature.integers({of_axis(name + "_size", axis), of_axis(name + "_step", axis)});
  }
  return signature;
}

void add_over_images(Planner& planner, const ConvProblem& problem, Step step,
                     const Signature& signature, NamedArguments arguments, int width,
                     int64_t parts) {
  const auto pass = [&](const std::string& name, TensorArg tensor) {
    if (!near_span(tensor) || run_width(tensor, width) != width)
      tensor = densified(planner, tensor);
    arguments.set(name, tensor)
        .set(name + "_span", near_span(tensor).value_or(0) / bytes(tensor.dtype));
    for (int axis = 0; axis < 3; ++axis)
      arguments.set(of_axis(name + "_size", axis), tensor.size(axis))
          .set(of_axis(name + "_step", axis), tensor.size(axis) > 1 ? tensor.stride(axis) : 0);
  };
  pass("input", problem.input());
  DenseResults results(planner);
  TensorArg sums;
  if (problem.of_weights()) {
    pass("other", problem.y);
    sums = planner.workspace(DType::F32, {parts, problem.w.elements()});
    arguments.set("result", sums);
  } else {
    arguments.set("other", densified(planner, problem.w));
    pass("result", results.place_of(problem.opposite()));
    problem.pass_to(planner, arguments);
  }
  step.launch.arguments = signature.pack(arguments);
  planner.add(std::move(step));
  problem.of_weights() ? add_finish(planner, problem, sums, problem.w) : results.deliver();
}

}  // namespace rocke
