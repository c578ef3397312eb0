#include "kernels/gemm/epilogue.h"

#include "ir/narrow.h"

namespace rocke {

using namespace tile;

namespace {

Value plus(Value x, Value y) { return x + y; }
Value times(Value x, Value y) { return x * y; }

}  // namespace

GlobalView GemmTile::of(const BatchedView& view) const {
  GlobalView matrix = view.at(batch);
  if (blank) matrix.extents[0] = min(matrix.extents[0], end);
  return matrix;
}

GemmEpilogue::GemmEpilogue(const Team& team, const GemmForm& form, const GemmParameters& parameters)
    : team_(team), form_(form), p_(parameters) {
  if (!form.function.empty()) function_.emplace(form.function, form.operands());
}

Tile GemmEpilogue::fetch(const GemmTile& job, const BatchedView& from, std::array<bool, 2> varies,
                         Layout layout, Point at) const {
  for (const int axis : {0, 1}) {
    if (varies[axis]) continue;
    layout = layout.collapsed(axis);
    at[axis] = team_.builder().integer(0);
  }
  const Tile loaded = load(team_, job.of(from).window(at, layout.shape()), layout);
  return is_exact() ? loaded : convert(loaded, DType::F32);
}

std::optional<Tile> GemmEpilogue::input(const GemmTile& job, int index, const Tile& like,
                                        const Point& at) const {
  const std::optional<GemmInput>& form = form_.inputs[index];
  if (!form) return std::nullopt;
  return fetch(job, p_.inputs[index], form->varies, like.layout(), at);
}

Tile GemmEpilogue::linear(const GemmTile& job, Tile sums, const Point& at) const {
  if (!is_exact()) sums = convert(sums, DType::F32);
  for (const int side : {0, 1}) {
    const std::optional<BlockForm>& scale = form_.blocks[side];
    if (!scale || form_.in_loop(side)) continue;
    const BlockView view{*scale, p_.blocks[side].at(job.batch)};
    sums = map(sums, view.values(view.fetch(team_, sums.layout(), side, at[side], {})), times);
  }
  if (form_.alpha) sums = map(sums, [&](Value x) { return x * splat(p_.alpha, x.type().count); });
  if (form_.beta)
    sums = map(sums, fetch(job, p_.c, {true, true}, sums.layout(), at),
               [&](Value x, Value old) { return fma(old, splat(p_.beta, x.type().count), x); });
  const std::optional<Tile> bias = input(job, kBias, sums, at);
  return bias ? map(sums, *bias, plus) : sums;
}

Tile GemmEpilogue::activated(const GemmTile& job, const Tile& sums, const Point& at) const {
  const auto active = [&](Value x) {
    return is_exact() && form_.activation == Activation::Relu ? max(x, 0)
                                                              : activate(form_.activation, x);
  };
  if (!form_.gated) return map(linear(job, sums, at), active);
  const Shape half = {sums.shape()[0], sums.shape()[1] / 2};
  const Tile gate = map(linear(job, sums.slice({}, half), at), active);
  return map(gate, linear(job, sums.slice({0, half[1]}, half), {at[0], at[1] + p_.n}), times);
}

Tile GemmEpilogue::apply(const ElementFunction& function, const GemmTile& job, const Tile& x,
                         const Point& at) const {
  std::vector<Tile> tiles = {x};
  for (const int axis : {0, 1})
    tiles.push_back(
        map(indices(team_, x.layout(), axis), [&](Value index) { return at[axis] + index; }));
  for (int i = kFirstOperand; i < kInputKinds; ++i)
    if (const std::optional<Tile> operand = input(job, i, x, at)) tiles.push_back(*operand);
  for (Tile& each : tiles) each = each.rearranged(x.layout(), 1);
  std::vector<Value> results;
  for (int slot = 0; slot < x.layout().slot_count(); ++slot) {
    std::vector<Value> arguments;
    for (const Tile& each : tiles) arguments.push_back(each.chunks()[slot]);
    results.push_back(function(arguments));
  }
  return Tile(x.layout(), std::move(results)).rearranged(x.layout(), x.width());
}

Tile GemmEpilogue::stored(const GemmTile& job, Tile x, const Point& at) const {
  if (const std::optional<Tile> residual = input(job, kResidual, x, at))
    x = map(x, *residual, plus);
  if (function_) x = apply(*function_, job, x, at);
  // One division for each different scale.
  if (const std::optional<Tile> scale = input(job, kScaleOut, x, at))
    x = map(x, map(*scale, [](Value s) { return 1.0 / s; }), times);
  if (form_.divisor)
    x = map(x, [&](Value y) { return y * splat(1.0 / p_.divisor, y.type().count); });
  if (job.blank)
    x = map(x, [&](Value y) { return select(job.blank, team_.builder().zero(y.type()), y); });
  const DType out = form_.c.dtype;
  return bits(out) == 8 ? map(x, [&](Value y) { return ir::saturate(y, out); }) : convert(x, out);
}

}  // namespace rocke
