#include "kernels/attention/softmax.h"

#include <cfloat>
#include <numbers>

#include "ir/math.h"
#include "tile/exchange.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr double kLazyExponent = 8;
// Past this a rounded maximum is too far from the exact product that an fma takes it from.
constexpr double kLargeExponent = 0x1p16;

Value larger(Value a, Value b) { return max(a, b); }
Value plus(Value a, Value b) { return a + b; }
Value minus(Value a, Value b) { return a - b; }
Value times(Value a, Value b) { return a * b; }
Value exp2(Value x) { return ir::each(Opcode::Exp2, x); }

// Whether `test` holds for any element in the wave.
Value any(const Tile& tile, const std::function<Value(Value)>& test) {
  Value found;
  for (const Value x : tile.chunks()) found = found ? found | test(x) : test(x);
  return convert(found.builder->op(Opcode::Ballot, {found}), DType::I1);
}

// A NaN among the scores still reaches the output, through its own weight.
Tile row_maxima(const Team& team, const Tile& scores) {
  if (!team.target().has(Feature::Amdgpu)) return reduce(team, scores, 1, larger);
  const Opcode op = ir::opcode("fmax_of_numbers");
  const Combine pair = [&](Value a, Value b) { return team.builder().op(op, {a, b}); };
  // A chain, which AMD takes three at a time.
  const Layout rows = scores.layout().collapsed(1);
  std::vector<Value> tops(rows.slot_count());
  for (int slot = 0; slot < scores.layout().slot_count(); ++slot) {
    Value& top = tops[rows.slot_at({scores.layout().at(0, slot)[0], 0})];
    top = top ? pair(top, scores.slots(slot, 1)) : scores.slots(slot, 1);
  }
  return reduce_threads(team, {rows, std::move(tops)}, scores.layout(), 1, pair);
}

// To nearest, with ties away from zero, in a third of the instructions of an exact conversion.
Value rounded_to_bf16(Value pair) {
  const auto bits = [&](int i) { return bitcast(slice(pair, i), DType::I32) + 0x8000; };
  return bitcast(bits(0) >> 16 | (bits(1) & -0x10000), ir::Type::vector(DType::BF16, 2));
}

}  // namespace

// The maximum starts finite, so a row that sees nothing never computes inf - inf.
OnlineSoftmax::OnlineSoftmax(const Team& team, const Layout& scores, Value unit, bool lazy)
    : team_(team),
      layout_(scores),
      unit_(unit),
      exponent_(unit * std::numbers::log2e),
      lazy_(lazy),
      top_(Tile::filled(scores.collapsed(1), team.builder().real(-FLT_MAX), 1)),
      sum_(Tile::filled(scores.collapsed(1), team.builder().real(0), 1)) {}

Tile OnlineSoftmax::add(Tile scores) {
  Builder& b = team_.builder();
  const Tile before = top_;
  top_ = map(before, row_maxima(team_, scores), [&](Value old, Value top) {
    return lazy_ ? select((top - old) * exponent_ > kLazyExponent, top, select(equal(old, -FLT_MAX), max(old, top), old)) : max(old, top);
  });
  correction_ = map(before, top_, [&](Value old, Value top) { return exp2((old - top) * exponent_); });

  Tile offset = map(top_, [&](Value top) { return b.op(Opcode::Fneg, {top * exponent_}); });
  const Value large = any(offset, [&](Value x) { return b.op(Opcode::Fabs, {x}) > kLargeExponent; });
  b.branch(large, scores.carried() + offset.carried(), [&] {
    scores = map(scores, top_, minus);
    offset = map(offset, [&](Value) { return b.op(Opcode::Opaque, {b.real(0)}); });
  });
  const Tile weights = map(scores, offset, [&](Value x, Value by) { return exp2(fma(x, exponent_, by)); });
  sum_ = map(map(sum_, correction_, times), reduce_slots(weights, 1, plus), plus);
  // This keeps the exponentials ahead of any wait for a product that is still running.
  sum_ = map(sum_, [&](Value x) { return b.op(Opcode::Opaque, {x}); });
  return weights;
}

void OnlineSoftmax::rescale(Tile& output) const {
  const auto scale = [&] { output = map(output, correction_, times); };
  if (!lazy_) return scale();
  team_.builder().branch(any(correction_, [](Value x) { return x < 1.0; }), output.carried(), scale);
}

OnlineSoftmax::Totals OnlineSoftmax::finish(const Tile* sinks) const {
  Tile sum = reduce_threads(team_, sum_, layout_, 1, plus);
  Tile top = map(top_, [&](Value x) { return max(x * unit_, -FLT_MAX); });
  Tile share = map(sum, [&](Value) { return team_.builder().real(1); });
  if (sinks) {
    const Tile higher = map(top, *sinks, larger);
    share = map(map(top, higher, minus), ir::exp);
    sum = map(map(sum, share, times), map(map(*sinks, higher, minus), ir::exp), plus);
    top = higher;
  }
  return {map(share, sum, [](Value x, Value total) { return select(equal(total, 0.0), 0.0, x * ir::each(Opcode::Rcp, total)); }),
          map(top, map(sum, ir::log), plus)};
}

Tile as_operand(const Team& team, const Tile& weights, DType dtype, const Layout& layout) {
  const Target& target = team.target();
  const Tile pairs = weights.rearranged(weights.layout(), 2);
  const bool by_hand = dtype == DType::BF16 && target.has(Feature::Amdgpu) && !target.has(Feature::Cdna4);
  return relayout(team, by_hand ? map(pairs, rounded_to_bf16) : convert(pairs, dtype), layout);
}

}  // namespace rocke::attention
