#include "kernels/gemm/parameters.h"

#include "support/format.h"

namespace rocke {
namespace {

using ir::Opcode;
using ir::Space;
using ir::Type;
using ir::Value;

BatchedView declare_matrix(ir::Builder& b, std::string_view name, const GemmMatrix& matrix,
                           std::array<Value, 2> extents, bool batched, bool mapped) {
  BatchedView view{{b.parameter(std::string(name), Type::pointer(matrix.dtype, Space::Global)),
                    matrix.memory, extents}};
  for (const int axis : {0, 1})
    view.first.strides[axis] = b.parameter(format("{}_stride{}", name, axis), DType::I64);
  for (int axis = 0; batched && axis < 2; ++axis)
    view.batch_strides[axis] = b.parameter(format("{}_batch_stride{}", name, axis), DType::I64);
  if (mapped) view.first.map = b.parameter(format("{}_map", name), Type::tensor_map());
  return view;
}

void declare_sizes(ir::Builder& b, GemmParameters& p) {
  p.m = b.parameter("M", DType::I32);
  p.n = b.parameter("N", DType::I32);
  p.k = b.parameter("K", DType::I32);
}

GemmParameters declare_strided(ir::Builder& b, const GemmSpec& spec) {
  const GemmForm& form = spec.form;
  const bool tma = spec.config.pipeline.engine == tile::CopyEngine::Tma;
  GemmParameters p;
  declare_sizes(b, p);
  if (form.batched) {
    p.batches = b.parameter("batches", DType::I32);
    p.inner_batches = b.parameter("inner_batches", DType::I32);
  }
  if (form.alpha) p.alpha = b.parameter("alpha", DType::F32);
  if (form.beta) p.beta = b.parameter("beta", DType::F32);
  p.a = declare_matrix(b, "A", form.a, {p.m, p.k}, form.batched, tma);
  p.b = declare_matrix(b, "B", form.b, {p.n, p.k}, form.batched, tma);
  p.c = declare_matrix(b, "C", form.c, {p.m, p.n}, form.batched,
                       spec.config.store == tile::StorePath::Tma);
  if (form.bias) {
    const Value one = b.integer(1);
    const auto [rows, columns] = form.bias->varies;
    p.bias = declare_matrix(b, "bias", form.bias->matrix, {rows ? p.m : one, columns ? p.n : one},
                            form.batched, false);
  }
  return p;
}

// Completes a packed matrix, and gives the test that its form holds.
Value complete_packed(BatchedView& view, std::array<Value, 2> extents, Value batch_stride) {
  tile::GlobalView& matrix = view.first;
  ir::Builder& b = *matrix.base.builder;
  const int inner = matrix.form.inner;
  const int size = bytes(matrix.dtype());
  matrix.extents = extents;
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
    return BatchedView{
        {b.parameter(name, Type::pointer(matrix.dtype, Space::Global)), matrix.memory}};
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

tile::GlobalView BatchedView::at(const std::array<Value, 2>& batch) const {
  tile::GlobalView view = first;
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
  return spec.form.arguments == GemmArguments::Packed ? declare_packed(builder, spec.form)
                                                      : declare_strided(builder, spec);
}

}  // namespace rocke
