#include "kernels/gemm/parameters.h"

#include "kernels/gemm/early_inputs.h"
#include "kernels/gemm/groups.h"
#include "support/format.h"

namespace rocke {

using ir::Value;

SectionNames::SectionNames(int index, int axis)
    : matrix(axis == 0 ? "A" : "B"),
      bias(kInputNames[kBias]),
      end(format("end{}", index)),
      c(format("C{}", index)) {
  if (index == 0) return;
  matrix += std::to_string(index);
  bias += std::to_string(index);
}

Signature gemm_signature(const GemmSpec& spec, const MainLoopPlan* loop) {
  const GemmForm& form = spec.form;
  Signature signature;
  signature.integers({"M", "N", "K"});
  if (form.batched) signature.integers({"batches", "inner_batches"});
  const DType number = form.wide_numbers ? DType::F64 : DType::F32;
  if (form.alpha) signature.real("alpha", number);
  if (form.beta) signature.real("beta", number);
  if (form.divisor) signature.real("divisor", number);
  const auto add = [&](std::string_view name, const GemmMatrix& matrix,
                       const std::vector<int>& extents = {}) {
    signature.tensor(name, matrix.dtype, form.batched ? kBatchedRank : 2, matrix.memory, extents);
  };
  const auto add_operand = [&](std::string_view name, int side) {
    // Its rows may be packed or padded, so their length is not K.
    add(name, side == 0 ? form.a : form.b, {1});
    if (spec.config.pipeline.engine == tile::CopyEngine::Tma)
      signature.map(name, loop->map_form(side));
  };
  for (int side = 0; form.multiplies() && side < 2; ++side)
    add_operand(side == 0 ? "A" : "B", side);
  if (form.writes_c()) add("C", form.c);
  const bool stores_by_tma = form.writes_c() && spec.config.store == tile::StorePath::Tma;
  const bool cuts_tiles = form.sections > 1 && !form.gated;
  if (stores_by_tma && !cuts_tiles) signature.map("C", loop->map_form(2));
  for (size_t i = 0; i < kBlockKinds; ++i)
    if (const auto& blocks = form.blocks[i]) add(kBlockNames[i], blocks->matrix, {0, 1});
  for (size_t i = 0; i < kInputKinds; ++i)
    if (const auto& input = form.inputs[i]) add(kInputNames[i], input->matrix);
  for (const int side : {0, 1})
    if (const auto& matrix = form.given[side]) add(kGivenNames[side], *matrix);
  for (size_t i = 0; i < kBlockKinds; ++i)
    if (const auto& blocks = form.given_blocks[i]) add(kGivenBlockNames[i], blocks->matrix);
  add_group_parameters(signature, form);
  if (form.has_partials())
    signature.integers({"whole", "padded", "share", "runs", "units"})
        .tensor("slots", form.sum_type());
  if (form.finishes) signature.tensor("arrivals", DType::I64);
  for (int i = 0; loop && i < loop->staged_inputs; ++i)
    signature.map(kInputNames[stageable_inputs(form)[i]], loop->map_form(3));
  for (int i = 0; form.sections > 1 && i < form.sections; ++i) {
    const SectionNames names(i, form.section_axis);
    signature.integers({names.end});
    if (stores_by_tma && cuts_tiles) signature.map(names.c, loop->map_form(2));
    if (i > 0 && form.multiplies()) add_operand(names.matrix, form.section_axis);
    if (const auto& bias = form.inputs[kBias])
      i > 0 ? add(names.bias, bias->matrix) : void(signature.integers({"biased"}));
  }
  for (int i = 1; form.multiplies() && i < form.stacked; ++i) add_operand(kBelowNames[i - 1], 1);
  for (int i = 0; i < form.results; ++i) {
    add(kFurtherResults[i], form.c);
    if (stores_by_tma) signature.map(kFurtherResults[i], loop->map_form(2));
  }
  return signature;
}

GemmParameters::GemmParameters(const Parameters& declared, const GemmForm& form)
    : Parameters(declared), m(declared["M"]), n(declared["N"]), k(declared["K"]) {
  const auto sized = [&](std::string_view name, const tile::Point& extents) {
    tile::TensorView view = declared.tensor(name);
    for (const int axis : {0, 1})
      if (view && extents[axis]) view.extents[axis] = extents[axis];
    return view;
  };
  const Value columns = n * form.halves();
  a = sized("A", {m});
  b = sized("B", {columns});
  c = sized("C", {m, n});
  for (int i = 0; i < form.results; ++i) results.push_back(sized(kFurtherResults[i], {m, n}));
  for (size_t i = 0; i < kInputKinds; ++i) {
    const std::optional<GemmInput>& input = form.inputs[i];
    if (!input) continue;
    tile::Point extents = {m, i == kBias ? columns : n};
    for (const int axis : {0, 1})
      if (!input->varies[axis]) extents[axis] = m.builder->integer(1);
    inputs[i] = sized(kInputNames[i], extents);
  }
  section_axis = form.section_axis;
  cuts_tiles = form.sections > 1 && !form.gated;
  for (int i = 0; form.sections > 1 && i < form.sections; ++i) {
    const SectionNames names(i, section_axis);
    const Value start = i == 0 ? m.builder->integer(0) : sections.back().end;
    const Value end = declared[names.end];
    tile::TensorView bias = declared.tensor(names.bias);
    if (const std::optional<GemmInput>& input = form.inputs[kBias]) {
      const bool varies = input->varies[section_axis];
      bias.extents = inputs[kBias].extents;
      bias.extents[section_axis] =
          select(equal(declared["biased"] & (1 << i), 0), 0, varies ? end : m.builder->integer(1));
      if (varies)
        bias.base = advance(bias.base, convert(0 - start, DType::I64) * bias.strides[section_axis] *
                                           bytes(bias.dtype()));
    }
    sections.push_back(
        {sized(names.matrix, {end - start}), bias, start, end, declared.tensor(names.c).map});
  }
}

tile::TensorView GemmParameters::slot(Value index, Value rows, const GemmConfig& config) const {
  ir::Builder& builder = *index.builder;
  const int columns = config.tile[1];
  const Value start = convert(index, DType::I64) * (config.tile[0] * columns * 4);
  return {advance(tensor("slots").base, start),
          {1, 4},
          {rows, builder.integer(columns)},
          {builder.integer(columns, DType::I64), builder.integer(1, DType::I64)}};
}

std::array<Value, 2> GemmParameters::runs_in(Value tile) const {
  const Parameters& p = *this;
  return {tile * p["padded"] / p["share"], ((tile + 1) * p["padded"] - 1) / p["share"] + 1};
}

std::pair<Batch, Value> locate_tile(const Parameters& p, Value index, Value per_matrix) {
  const Value zero = index.builder->integer(0);
  if (!p["batches"]) return {{zero, zero}, index};
  const auto [matrix, within] = tile::divide(index, per_matrix);
  return {tile::divide(matrix, p["inner_batches"]), within};
}

}  // namespace rocke
