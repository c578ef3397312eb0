#include "kernels/gemm/epilogue.h"

#include <cmath>

#include "ir/narrow.h"
#include "kernels/common/access.h"
#include "kernels/gemm/exact_dot.h"
#include "kernels/gemm/groups.h"
#include "tile/exchange.h"
#include "tile/widen.h"

namespace rocke {

using namespace tile;

namespace {

// The even columns and the odd ones.
std::array<Tile, 2> unpaired(const Team& team, const Tile& x) {
  const Layout& given = x.layout();
  const Layout layout = layout_of_pairs(given);
  int apart = 0;  // the lanes that hold two neighbours, if one does not hold both
  for (int bit = 1; bit < team.target().wave_size; bit *= 2)
    if (place(given.threads(), bit) == Coord{0, 1}) apart = bit;
  std::array<std::vector<Value>, 2> slots;
  for (int slot = 0; slot < layout.slot_count(); ++slot) {
    const auto [row, column] = place(layout.slots(), slot);
    const Value own = x.slots(given.slot_at({row, 2 * column}), 1);
    const Value other =
        apart > 0 ? exchange(own, apart) : x.slots(given.slot_at({row, 2 * column + 1}), 1);
    const Value even = equal(team.thread() & apart, 0);
    slots[0].push_back(apart > 0 ? select(even, own, other) : own);
    slots[1].push_back(apart > 0 ? select(even, other, own) : other);
  }
  const int width = layout.slot_count() % 2 == 0 ? 2 : 1;
  return {Tile(layout, slots[0]).rearranged(layout, width),
          Tile(layout, slots[1]).rearranged(layout, width)};
}

// 16-bit floats as f32, in pairs. LLVM would take all of a tile's words apart where they are made.
Tile widened_pairs(const Tile& x) {
  return map(pinned_words(x.rearranged(x.layout(), 2)), [](Value pair) {
    if (pair.type().element != DType::BF16) return convert(pair, DType::F32);
    return floats_in(bitcast(pair, DType::I32), DType::BF16);
  });
}

}  // namespace

TensorView GemmTile::of(const TensorView& matrices) const {
  TensorView matrix = matrix_at(matrices, batch);
  if (blank) matrix.extents[0] = min(matrix.extents[0], end);
  for (const int axis : {0, 1})
    if (limits[axis]) matrix.extents[axis] = min(matrix.extents[axis], limits[axis]);
  return matrix;
}

TensorView GemmTile::input(const GemmParameters& p, int index, int half) const {
  if (index != kBias || p.sections.empty()) return of(p.inputs[index]);
  return of(section ? section->bias : p.sections[half].bias);
}

Tile as_result(const Tile& x, DType dtype) {
  if (bits(dtype) != 8) return convert(x, dtype);
  return map(x, [&](Value y) { return ir::saturate(y, dtype); });
}

GemmEpilogue::GemmEpilogue(const Team& team, const GemmForm& form, const GemmParameters& parameters)
    : team_(team), form_(form), p_(parameters) {
  if (!form.function.empty()) function_.emplace(form.function, form.operands());
}

Tile GemmEpilogue::fetch(const TensorView& from, std::array<bool, 2> varies, Layout layout,
                         Point at) const {
  for (const int axis : {0, 1}) {
    if (varies[axis]) continue;
    layout = layout.collapsed(axis);
    at[axis] = team_.builder().integer(0);
  }
  const Tile loaded = load(team_, from.window(at, layout.shape()), layout);
  return is_exact() ? loaded : convert(loaded, DType::F32);
}

std::optional<Tile> GemmEpilogue::input(const GemmTile& job, int index, const Tile& like,
                                        const Point& at, int half) const {
  const std::optional<GemmInput>& form = form_.inputs[index];
  if (!form) return std::nullopt;
  if (const auto early = job.fetched ? job.fetched(index, half, like.layout()) : std::nullopt)
    return is_exact() ? *early : convert(*early, DType::F32);
  return fetch(job.input(p_, index, half), form->varies, like.layout(), at);
}

// Whether nothing comes between the scales and scale_out, which is then one more of them.
// A scale for each element takes too many registers for that.
bool GemmEpilogue::only_scales() const {
  const std::optional<GemmInput>& scale = form_.inputs[kScaleOut];
  return !(scale && scale->varies[0] && scale->varies[1]) && !form_.beta && !form_.inputs[kBias] &&
         !form_.inputs[kResidual] && !form_.gated && form_.activation == Activation::None &&
         !function_;
}

bool GemmEpilogue::scales_whole_tiles() const {
  const auto is_outer = [&](int side) { return form_.blocks[side] && !form_.in_loop(side); };
  const bool divides = only_scales() && (form_.divisor || form_.inputs[kScaleOut]);
  return form_.rescues() || divides || is_outer(0) + is_outer(1) + form_.alpha > 1;
}

std::vector<Factor> GemmEpilogue::divisors(const GemmTile& job, const Tile& like,
                                           const Point& at) const {
  std::vector<Factor> factors;
  if (const std::optional<Tile> scale = input(job, kScaleOut, like, at))
    factors.push_back({*scale, true});
  if (form_.divisor) factors.push_back(uniform_factor(like, p_["divisor"], true));
  return factors;
}

std::vector<Factor> GemmEpilogue::scales(const GemmTile& job, const Tile& sums,
                                         const Point& at) const {
  std::vector<Factor> factors = only_scales() ? divisors(job, sums, at) : std::vector<Factor>();
  for (const int side : {0, 1}) {
    const std::optional<BlockForm>& scale = form_.blocks[side];
    if (!scale || form_.in_loop(side)) continue;
    const BlockView view{*scale, matrix_at(p_.tensor(kBlockNames[side]), job.batch)};
    factors.push_back({view.outer_values(team_, sums.layout(), side, at[side])});
  }
  if (form_.alpha) factors.push_back(uniform_factor(sums, p_["alpha"]));
  return factors;
}

Tile GemmEpilogue::scaled_piece(const Tile& sums, std::vector<Factor> factors) const {
  // A sum that underflowed in the loop is off by about 2^-150, and the result by that times this.
  constexpr int kMostGain = 24;
  const bool gains = form_.rescues() && !factors.empty();
  const int lift = form_.lifted ? kLift : 0;
  if (form_.lifted)
    factors.push_back(uniform_factor(sums, team_.builder().real(std::ldexp(1.0, -lift))));
  return multiplied(team_, convert(sums, DType::F32), std::move(factors),
                    gains ? std::optional(kMostGain - lift) : std::nullopt, form_.invariant);
}

Value GemmEpilogue::exact_element(const GemmTile& job, Value row, Value column,
                                  Value wanted) const {
  const auto blocks = [&](BlockIndex kind) {
    const std::optional<BlockForm>& form = form_.given_blocks[kind];
    return form ? std::optional(
                      BlockView{*form, matrix_at(p_.tensor(kGivenBlockNames[kind]), job.batch)})
                : std::nullopt;
  };
  const auto operand = [&](int side, Value index) {
    const TensorView matrix = matrix_at(p_.tensor(kGivenNames[side]), job.batch);
    return row_of(form_.given[side].value_or(GemmMatrix()), matrix, index);
  };
  DotOperand a = operand(0, form_.gathers ? source_row(p_, row) : row), b = operand(1, column);
  a.row = row;
  if (change_a) a.change = std::bind_front(change_a, row);
  if (p_[kColumnsName]) a.columns = {p_[kColumnsName], p_.k};
  a.scale = blocks(kScaleA);
  b.scale = blocks(kScaleB);
  b.zero = blocks(kZeroB);
  // Nothing changes a NaN, so a model that has diverged does not also crawl.
  const auto goes_on = [&](Value sum) { return in_any_lane(team_, wanted & equal(sum, sum)); };
  Value x = exact_dot(a, b, team_.builder().integer(0), p_.k, goes_on);
  if (form_.alpha) x = x * convert(p_["alpha"], DType::F64);
  if (only_scales() && form_.divisor) x = x / convert(p_["divisor"], DType::F64);
  if (const std::optional<GemmInput>& scale = form_.inputs[kScaleOut]; scale && only_scales()) {
    const TensorView view = matrix_at(p_.inputs[kScaleOut], job.batch);
    Value at = view.base;
    for (const int axis : {0, 1})
      if (scale->varies[axis])
        at = offset_by(at, wide(axis == 0 ? row : column) * view.strides[axis]);
    x = x / convert(element_at(at), DType::F64);
  }
  return convert(x, DType::F32);
}

Tile GemmEpilogue::rescued(const GemmTile& job, const Tile& x, const Point& at) const {
  const int half = x.shape()[1] / form_.pieces_of_b();
  return replace_non_finite(team_, x, [&](const Point& own, Value wanted) {
    const Value row = at[0] + own[0];
    const Value column = at[1] + own[1] % half;
    wanted = wanted & (row < job.end) & (column < p_.n * (form_.interleaved ? 2 : 1));
    return exact_element(job, select(wanted, row, 0),
                         select(wanted, column + own[1] / half * p_.n, 0), wanted);
  });
}

Point GemmEpilogue::in_product(const Point& at) const {
  return form_.interleaved ? Point{at[0], at[1] * 2} : at;
}

Tile GemmEpilogue::scaled(const GemmTile& job, const Tile& sums, const Point& in_c) const {
  if (is_exact()) return sums;
  const Point at = in_product(in_c);
  const Shape half = {sums.shape()[0], sums.shape()[1] / form_.pieces_of_b()};
  // The columns' scales need registers beside the sums, so a wide tile goes in pieces.
  const int most_columns = team_.target().has(Feature::Ptx) ? 16 : 32;
  const Layout layout = sums.layout().piece(half);
  const std::optional<BlockForm>& scale = form_.blocks[kScaleB];
  const std::optional<GemmInput>& divisor = form_.inputs[kScaleOut];
  const bool by_column =
      (scale && !form_.in_loop(kScaleB) && !scale->uniform) || (divisor && divisor->varies[1]);
  Shape piece = half;
  while (by_column && layout.piece(piece).collapsed(0).slot_count() > most_columns &&
         layout.divides_into({piece[0], piece[1] / 2}))
    piece[1] /= 2;
  // ptxas finds the registers to wait for all the pieces' scales at once.
  const bool ahead = team_.target().has(Feature::Ptx);
  std::vector<Tile> pieces;
  std::vector<std::vector<Factor>> factors;
  for (int column = 0; column < sums.shape()[1]; column += piece[1]) {
    Point origin = at + Coord{0, column % half[1]};
    if (column >= half[1]) origin[1] = origin[1] + p_.n;
    pieces.push_back(sums.slice({0, column}, piece));
    factors.push_back(scales(job, pieces.back(), origin));
    if (!ahead) pieces.back() = scaled_piece(pieces.back(), factors.back());
  }
  for (size_t i = 0; ahead && i < pieces.size(); ++i)
    pieces[i] = scaled_piece(pieces[i], factors[i]);
  const Tile x = pieces.size() == 1 ? pieces[0] : joined(pieces, sums.shape());
  return form_.rescues() ? rescued(job, x, at) : x;
}

Tile GemmEpilogue::linear(const GemmTile& job, Tile sums, const Point& at, int half) const {
  if (form_.beta)
    sums = map(sums, fetch(job.of(p_.c), {true, true}, sums.layout(), at), [&](Value x, Value old) {
      const DType type = p_["beta"].type().element;
      return convert(fma(convert(old, type), splat(p_["beta"], x.type().count), convert(x, type)),
                     DType::F32);
    });
  const std::optional<Tile> bias = input(job, kBias, sums, at, half);
  return bias ? map(sums, *bias, std::plus()) : sums;
}

Tile GemmEpilogue::activated(const GemmTile& job, const Tile& sums, const Point& at) const {
  const auto active = [&](Value x) {
    return is_exact() && form_.activation == Activation::Relu ? max(x, 0)
                                                              : activate(form_.activation, x);
  };
  if (!form_.gated) return map(linear(job, sums, at), active);
  const auto gate = [&](Value x, Value y) {
    return activate_gated(form_.activation, form_.clamp, x, y);
  };
  if (form_.interleaved) {
    const auto [even, odd] = unpaired(team_, linear(job, sums, in_product(at)));
    return map(even, odd, gate);
  }
  const Shape half = {sums.shape()[0], sums.shape()[1] / 2};
  const Tile first = linear(job, sums.slice({}, half), at);
  return map(first, linear(job, sums.slice({0, half[1]}, half), {at[0], at[1] + p_.n}, 1), gate);
}

std::vector<Tile> GemmEpilogue::rounded(const GemmTile& job, const Tile& sums,
                                        const Point& at) const {
  const Shape shape = {sums.shape()[0], sums.shape()[1] / form_.halves()};
  std::vector<Tile> halves;
  for (int half = 0; half < form_.halves(); ++half) {
    const Tile x =
        linear(job, sums.slice({0, half * shape[1]}, shape), {at[0], at[1] + p_.n * half}, half);
    halves.push_back(pinned_words(convert(x.rearranged(x.layout(), 2), form_.c.dtype)));
  }
  return halves;
}

std::vector<Tile> GemmEpilogue::trained(const GemmTile& job, const std::vector<Tile>& halves,
                                        const Point& at) const {
  const Layout& layout = halves[0].layout();
  const Tile first = widened_pairs(halves[0]);
  if (form_.pass == GemmPass::Forward) {
    const auto gate = [&](Value x, Value y) {
      return activate_gated(form_.activation, form_.clamp, x, y);
    };
    const Tile out = form_.gated
                         ? map(first, widened_pairs(halves[1]), gate)
                         : map(first, [&](Value x) { return activate(form_.activation, x); });
    std::vector<Tile> results = halves;
    results.insert(results.begin(), convert(out, form_.c.dtype));
    return results;
  }
  std::vector<Tile> arguments;
  for (int i = kFirstOperand; i < kFirstOperand + form_.operands(); ++i) {
    const std::optional<Tile> staged = job.fetched(i, 0, layout);
    arguments.push_back(staged ? widened_pairs(staged->rearranged(layout, 2))
                               : input(job, i, first, at).value().rearranged(layout, 2));
  }
  const bool gates = arguments.size() == 2;
  std::array<std::vector<Value>, 3> chunks;
  for (size_t i = 0; i < first.chunks().size(); ++i) {
    const Value x = arguments[0].chunks()[i], dout = first.chunks()[i];
    const ActivationGradients all = gates
                                        ? activate_gated_backward(form_.activation, form_.clamp, x,
                                                                  arguments[1].chunks()[i], dout)
                                        : activate_backward(form_.activation, x, dout);
    const std::array each = {all.dx, gates ? all.dvalue : all.result, all.result};
    for (int j = 0; j <= form_.results; ++j) chunks[j].push_back(convert(each[j], form_.c.dtype));
  }
  std::vector<Tile> results;
  for (int j = 0; j <= form_.results; ++j) results.emplace_back(layout, std::move(chunks[j]));
  return results;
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
    x = map(x, *residual, std::plus());
  if (function_) x = apply(*function_, job, x, at);
  if (!only_scales()) x = multiplied(team_, x, divisors(job, x, at), {}, form_.invariant);
  // Sums of nothing stay zero unless something is added to them, or a scale is not finite.
  const bool adds = form_.beta || function_ || form_.inputs != GemmForm().inputs;
  const bool scales = form_.alpha || form_.divisor || form_.blocks != GemmForm().blocks;
  if (job.blank && (adds || scales))
    x = map(x, [&](Value y) { return select(job.blank, team_.builder().zero(y.type()), y); });
  return as_result(x, form_.c.dtype);
}

}  // namespace rocke
