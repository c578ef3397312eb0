#include "kernels/gemm/parameters.h"

#include "support/format.h"

namespace rocke {
namespace {

using ir::Opcode;
using ir::Space;
using ir::Type;
using ir::Value;

void declare_sizes(ir::Builder& b, GemmParameters& p) {
  p.m = b.parameter("M", DType::I32);
  p.n = b.parameter("N", DType::I32);
  p.k = b.parameter("K", DType::I32);
}

GemmParameters declare_strided(ir::Builder& b, const GemmSpec& spec) {
  const GemmForm& form = spec.form;
  GemmParameters p;
  declare_sizes(b, p);
  if (form.batched) {
    p.batches = b.parameter("batches", DType::I32);
    p.inner_batches = b.parameter("inner_batches", DType::I32);
  }
  const DType number = form.wide_numbers ? DType::F64 : DType::F32;
  if (form.alpha) p.alpha = b.parameter("alpha", number);
  if (form.beta) p.beta = b.parameter("beta", number);
  if (form.divisor) p.divisor = b.parameter("divisor", number);
  const auto declare = [&](const std::string& name, const GemmMatrix& matrix,
                           std::array<Value, 2> extents, bool mapped) {
    BatchedView view = declare_matrix(b, name, matrix, extents, form.batched);
    if (mapped) view.first.map = b.parameter(name + "_map", Type::tensor_map());
    return view;
  };
  const Value columns = p.n * form.halves();
  if (form.multiplies()) {
    const bool tma = spec.config.pipeline.engine == tile::CopyEngine::Tma;
    p.a = declare("A", form.a, {p.m, {}}, tma);
    p.b = declare("B", form.b, {columns, {}}, tma);
  }
  if (form.writes_c())
    p.c = declare("C", form.c, {p.m, p.n}, spec.config.store == tile::StorePath::Tma);
  for (size_t i = 0; i < kBlockKinds; ++i)
    if (const auto& blocks = form.blocks[i])
      p.blocks[i] = declare_matrix(b, kBlockNames[i], blocks->matrix, {}, form.batched);
  for (size_t i = 0; i < kInputKinds; ++i) {
    const std::optional<GemmInput>& input = form.inputs[i];
    if (!input) continue;
    std::array extents = {p.m, i == kBias ? columns : p.n};
    for (const int axis : {0, 1})
      if (!input->varies[axis]) extents[axis] = b.integer(1);
    p.inputs[i] = declare_matrix(b, kInputNames[i], input->matrix, extents, form.batched);
  }
  for (const int side : {0, 1})
    if (const auto& matrix = form.given[side])
      p.given[side] = declare_matrix(b, kGivenNames[side], *matrix,
                                     {side == 0 ? p.m : columns, p.k}, form.batched);
  for (size_t i = 0; i < kBlockKinds; ++i)
    if (const auto& blocks = form.given_blocks[i])
      p.given_blocks[i] =
          declare_matrix(b, kGivenBlockNames[i], blocks->matrix, {p.m, p.k}, form.batched);
  if (form.work == GemmWork::Groups) {
    p.group_sizes = b.parameter("group_sizes", Type::pointer(DType::I32, Space::Global));
    p.group_stride = b.parameter("group_stride", DType::I64);
  }
  if (form.has_partials()) {
    const auto count = [&](const char* name) { return b.parameter(name, DType::I32); };
    p.partition = {
        count("whole"), count("padded"),
        count("share"), count("runs"),
        count("units"), b.parameter("slots", Type::pointer(form.sum_type(), Space::Global))};
  }
  return p;
}

// Completes a packed matrix, and gives the test that its form holds.
Value complete_packed(BatchedView& view, std::array<Value, 2> extents, Value batch_stride) {
  tile::TensorView& matrix = view.first;
  ir::Builder& b = *matrix.base.builder;
  const int inner = matrix.form.inner;
  const int size = bytes(matrix.dtype());
  matrix.extents = {extents[0], extents[1]};
  matrix.strides.resize(2);
  matrix.strides[inner] = b.integer(1, DType::I64);
  matrix.strides[1 - inner] = convert(extents[inner], DType::I64);
  Value steps = extents[inner];
  if (batch_stride) {
    view.batch_strides = {b.zero(DType::I64), convert(batch_stride, DType::I64)};
    steps = steps | batch_stride;
  }
  const Value address = b.op(Opcode::Address, {matrix.base}, {}, DType::I32);
  const Value aligned = equal((address | steps * size) & (matrix.form.width * size - 1), 0);
  return aligned & (extents[inner] < tile::kNearStrideBytes / size);
}

GemmParameters declare_packed(ir::Builder& b, const GemmForm& form) {
  GemmParameters p;
  const auto declare = [&](const char* name, const GemmMatrix& matrix) {
    return BatchedView{{b.parameter(name, Type::pointer(stored_type(matrix.dtype), Space::Global)),
                        matrix.memory}};
  };
  p.a = declare("A", form.a);
  p.b = declare("B", form.b);
  p.c = declare("C", form.c);
  declare_sizes(b, p);
  std::array<Value, 3> strides;
  for (size_t i = 0; form.batched && i < 3; ++i)
    strides[i] = b.parameter(format("stride_{}", "abc"[i]), DType::I32);
  const Value a_aligned = complete_packed(p.a, {p.m, p.k}, strides[0]);
  p.inputs_aligned = a_aligned & complete_packed(p.b, {p.n, p.k}, strides[1]);
  p.output_aligned = complete_packed(p.c, {p.m, p.n}, strides[2]);
  return p;
}

}  // namespace

BatchedView declare_matrix(ir::Builder& b, std::string_view name, const GemmMatrix& matrix,
                           std::array<Value, 2> extents, bool batched) {
  BatchedView view{
      {b.parameter(std::string(name), Type::pointer(stored_type(matrix.dtype), Space::Global)),
       matrix.memory,
       {extents[0], extents[1]},
       std::vector<Value>(2)}};
  for (const int axis : {0, 1})
    view.first.strides[axis] = b.parameter(format("{}_stride{}", name, axis), DType::I64);
  for (int axis = 0; batched && axis < 2; ++axis)
    view.batch_strides[axis] = b.parameter(format("{}_batch_stride{}", name, axis), DType::I64);
  for (const int axis : {0, 1})
    if (!extents[axis])
      view.first.extents[axis] = b.parameter(format("{}_extent{}", name, axis), DType::I32);
  return view;
}

void add_matrix(LaunchPlan& launch, const tile::MatrixArgument& matrix, std::array<bool, 2> extents,
                bool batched) {
  const auto add = [&](auto value) { launch.arguments.emplace_back(Scalar::of(value)); };
  launch.arguments.emplace_back(Pointer{matrix.address});
  for (const int64_t stride : matrix.strides) add(stride);
  for (size_t axis = 0; batched && axis < 2; ++axis) add(matrix.batch_strides[axis]);
  for (const int axis : {0, 1})
    if (extents[axis]) add(static_cast<int32_t>(matrix.shape[axis]));
}

tile::TensorView Partition::slot(Value index, Value rows, const GemmConfig& config) const {
  ir::Builder& b = *slots.builder;
  const int columns = config.tile[1];
  const Value start = convert(index, DType::I64) * (config.tile[0] * columns * 4);
  return {advance(slots, start),
          {1, 4},
          {rows, b.integer(columns)},
          {b.integer(columns, DType::I64), b.integer(1, DType::I64)}};
}

std::pair<Batch, Value> GemmParameters::locate(Value index, Value per_matrix) const {
  const Value zero = index.builder->integer(0);
  if (!batches) return {{zero, zero}, index};
  const auto [matrix, within] = tile::divide(index, per_matrix);
  return {tile::divide(matrix, inner_batches), within};
}

tile::TensorView BatchedView::at(const Batch& batch) const {
  tile::TensorView view = first;
  for (const int axis : {0, 1}) {
    view.map_batch[axis] = batch[axis];
    if (!batch_strides[axis]) continue;
    const Value elements = convert(batch[axis], DType::I64) * batch_strides[axis];
    view.base = advance(view.base, elements * bytes(view.dtype()));
    // A tensor map cannot have a stride of zero, so there such an axis has one entry.
    view.map_batch[axis] = select(equal(batch_strides[axis], 0), 0, batch[axis]);
  }
  return view;
}

GemmParameters declare_gemm_parameters(ir::Builder& builder, const GemmSpec& spec) {
  return spec.form.arguments == GemmArguments::Strided ? declare_strided(builder, spec)
                                                       : declare_packed(builder, spec.form);
}

}  // namespace rocke
