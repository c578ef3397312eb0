#include "kernels/attention/softmax.h"

#include <cfloat>
#include <cmath>
#include <limits>
#include <map>
#include <numbers>

#include "ir/math.h"
#include "kernels/attention/arguments.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
// Past this a rounded maximum is too far from the exact product that an fma takes it from.
constexpr double kLargeExponent = 0x1p16;

Value exp2_ftz(Value x) { return ir::each(Opcode::Exp2, x); }

// A NaN among the scores still reaches the output, through its own weight.
Value larger_score(Value a, Value b) {
  const bool amd = a.builder->target()->has(Feature::Amdgpu);
  return amd ? a.builder->op(ir::opcode("fmax_of_numbers"), {a, b}) : max(a, b);
}

// To nearest, with ties away from zero, in a third of the instructions of an exact conversion.
Value rounded_to_bf16(Value pair) {
  const auto high = [&](int i) {
    const Value bits = bitcast(slice(pair, i), DType::I32) + 0x8000;
    return slice(bitcast(bits, ir::Type::vector(DType::I16, 2)), 1);
  };
  return bitcast(ir::pack(std::array{high(0), high(1)}), ir::Type::vector(DType::BF16, 2));
}

// Of this thread's columns alone. A NaN may or may not win.
Tile own_maxima(const Team& team, const Tile& scores) {
  if (!team.target().has(Feature::Amdgpu)) return reduce_slots(scores, 1, larger_score);
  // A chain, which AMD takes three at a time.
  const Layout rows = scores.layout().collapsed(1);
  std::vector<Value> tops(rows.slot_count());
  for (int slot = 0; slot < scores.layout().slot_count(); ++slot) {
    Value& top = tops[rows.slot_at({scores.layout().at(0, slot)[0], 0})];
    top = top ? larger_score(top, scores.slots(slot, 1)) : scores.slots(slot, 1);
  }
  return {rows, std::move(tops)};
}

// `a` in the rows where the condition holds, and `b` in the others.
Tile by_rows(const Tile& condition, const Tile& a, const Tile& b) {
  auto holds = condition.chunks().begin();
  return map(a, b, [&](Value x, Value y) { return select(*holds++, x, y); });
}

Tile as_row(std::span<const Value> values) {
  return {Layout({}, {{static_cast<int>(values.size()), 1, 1}}), {values.begin(), values.end()}};
}

// The subtrees of reduce_slots' tree that have at most eight terms, so they cost nothing more.
void add_subtrees(std::span<const Value> terms, std::vector<Value>& sums) {
  if (terms.size() <= 8)
    return sums.push_back(reduce_slots(as_row(terms), 1, std::plus()).slots(0, 1));
  add_subtrees(terms.first(terms.size() / 2), sums);
  add_subtrees(terms.subspan(terms.size() / 2), sums);
}

Tile sums_of_eight(const Tile& weights) {
  std::map<int, std::vector<Value>> rows;
  for (int slot = 0; slot < weights.layout().slot_count(); ++slot)
    rows[weights.layout().at(0, slot)[0]].push_back(weights.slots(slot, 1));
  std::vector<Value> sums;
  for (const auto& [row, terms] : rows) add_subtrees(terms, sums);
  return as_row(sums);
}

// The same sums, by way of a product of zeros. LLVM would else move the accumulators out of
// their AGPRs in every step, for the sake of the rare one that multiplies them.
Tile through(const Mma& product, const Tile& sums) {
  Builder& b = *sums.chunks()[0].builder;
  const Target& target = *b.target();
  // Only a wave that has its SIMD to itself is given AGPRs.
  const bool alone =
      b.definition().min_waves < 2 && product.threads() <= target.simds * target.wave_size;
  if (!target.has(Feature::Agprs) || !alone) return sums;
  const auto zeros = [&](const Layout& layout) {
    return Tile::filled(layout, b.zero(DType::F16), 1);
  };
  return product(zeros(product.a_in_registers()), zeros(product.b().value_or(Layout())), sums);
}

}  // namespace

// The maximum starts finite, so a row that sees nothing never computes inf - inf.
OnlineSoftmax::OnlineSoftmax(const Team& team, const Layout& scores, Value unit, DType dtype,
                             bool speculate, bool by_row)
    : team_(team),
      speculate_(speculate),
      by_row_(by_row),
      layout_(scores),
      unit_(unit),
      exponent_(unit * std::numbers::log2e),
      lift_(dtype == DType::F16   ? 12
            : dtype == DType::F32 ? 0
                                  : -10),
      limit_(dtype == DType::F16 ? 15.99 : lift_ + 8),
      top_(rows_of(-FLT_MAX)),
      sum_(rows_of(0)) {}

Tile OnlineSoftmax::rows_of(double value) const {
  return Tile::filled(layout_.collapsed(1), team_.builder().real(value), 1);
}

void OnlineSoftmax::start() { offset_ = rows_of(kNan); }

void OnlineSoftmax::restart(Value afresh) {
  const auto reset = [&](Tile& rows, double value) {
    rows = map(rows, [&](Value x) { return select(afresh, value, x); });
  };
  reset(top_, -FLT_MAX);
  reset(offset_, kNan);
  reset(sum_, 0);
}

Carried OnlineSoftmax::carried() { return top_.carried() + offset_.carried() + sum_.carried(); }

Tile OnlineSoftmax::add(Tile scores, Tile* output, Value factor) {
  Builder& b = team_.builder();
  Value exponent = factor ? exponent_ * factor : exponent_;
  const auto power = [&](Value x, Value by) { return fma(x, exponent, by); };
  Tile own, weights, sums, stays;
  Tile offset = offset_;
  correction_ = rows_of(1);
  const auto raise = [&] {
    const Tile before = top_;
    if (factor) {
      // The maxima must be those of the rounded products.
      scores = map(scores, [&](Value x) { return b.op(Opcode::Opaque, {x * factor}); });
      exponent = exponent_;
      own = {};
    }
    if (own.chunks().empty()) own = own_maxima(team_, scores);
    const Tile largest = reduce_threads(team_, own, layout_, 1, larger_score);
    top_ = map(before, largest, maximum);
    if (by_row_) {
      stays = map(map(largest, offset_, power), [&](Value x) { return x <= limit_; });
      top_ = by_rows(stays, before, top_);
    }
    correction_ =
        map(before, top_, [&](Value old, Value top) { return exp2_ftz((old - top) * exponent_); });
    sum_ = sum_ * correction_;
    offset_ = map(top_, [&](Value top) {
      const Value product = top * exponent_;
      return select(ir::magnitude(product) > kLargeExponent, kNan, lift_ - product);
    });
    if (output) *output = *output * correction_;
  };
  const auto subtract = [&] {
    scores = scores - (by_row_ ? by_rows(stays, rows_of(0), top_) : top_);
    offset = by_row_ ? by_rows(stays, offset, rows_of(lift_)) : rows_of(lift_);
  };
  const auto weigh = [&] {
    weights = map(map(scores, offset, power), exp2_ftz);
    sums = reduce_slots(weights, 1, std::plus());
  };
  const auto passes = [&](const Tile& tile, double limit) {
    return any_lane(any_slot(tile, [&](Value x) { return (x <= limit) ^ 1; }));
  };
  const Carried changed = carried() + (output ? output->carried() : correction_.carried());
  if (offset_.chunks().empty()) {
    raise();
    offset = offset_;
    b.branch(seldom(passes(offset_, FLT_MAX)), scores.carried() + offset.carried(), subtract);
    weigh();
  } else if (speculate_) {
    weigh();
    // In f16 a whole row of ordinary weights would pass the limit.
    raised_ = passes(lift_ > 0 ? sums_of_eight(weights) : sums, std::exp2(limit_));
    b.branch(seldom(raised_), changed + weights.carried() + sums.carried(), [&] {
      raise();
      subtract();
      weigh();
    });
  } else {
    own = own_maxima(team_, scores);
    raised_ = passes(map(own, offset_, power), limit_);
    b.branch(
        seldom(raised_),
        changed + scores.carried() + offset.carried() + (factor ? Carried{&exponent} : Carried()),
        [&] {
          raise();
          subtract();
        });
    weigh();
  }
  // Opaque keeps the exponentials ahead of any wait for a product that is still running.
  sum_ = map(sum_, sums, [&](Value x, Value y) { return b.op(Opcode::Opaque, {x + y}); });
  return weights;
}

void OnlineSoftmax::rescale(Tile& output, Value empty) const {
  const Value needed = empty ? raised_ & (empty ^ 1) : raised_;
  team_.builder().branch(seldom(needed), output.carried(), [&] { output = output * correction_; });
}

OnlineSoftmax::Totals OnlineSoftmax::finish(const Tile* sinks, bool exact) const {
  // Past this the exponential of a logit's rounding could leave the range.
  constexpr double kLargeLogit = 0x1p28;
  Tile top = map(top_, [&](Value x) { return max(x * unit_, -FLT_MAX); });
  // What takes the weights to be relative to e^top.
  Tile share = rows_of(std::exp2(-lift_));
  if (exact)
    share = share * map(top_, top, [&](Value x, Value rounded) {
              const Value lost = fma(x, unit_, 0.0 - rounded);
              return ir::exp_ftz(select(ir::magnitude(rounded) < kLargeLogit, lost, 0.0));
            });
  Tile sink_weights;
  if (sinks) {
    const Tile higher = map(top, *sinks, maximum);
    share = share * map(top - higher, ir::exp);
    sink_weights = map(*sinks - higher, ir::exp);
    top = higher;
  }
  Tile sum = reduce_threads(team_, sum_, layout_, 1, std::plus()) * share;
  if (sinks) sum = sum + sink_weights;
  return {map(share, sum,
              [](Value x, Value total) {
                return select(equal(total, 0.0), 0.0, x * ir::each(Opcode::Rcp, total));
              }),
          top, map(sum, ir::log)};
}

RowScales::RowScales(const Team& team, const Layout& operand)
    : team_(team), scales_(Tile::filled(operand.collapsed(1), team.builder().real(0x1p60), 1)) {}

Tile RowScales::apply(const Tile& operand, const Mma& product, Tile& sums) {
  // A new scale leaves room for 16 times the largest element, so that it seldom falls again.
  constexpr double kLargest = 0x1p15, kAimed = 0x1p10;
  const Tile own = own_maxima(team_, map(operand, ir::magnitude));
  const Value overflows = any_lane(any_slot(own * scales_, [](Value x) { return x > kLargest; }));
  team_.builder().branch(overflows, carried() + sums.carried(), [&] {
    const Tile largest = reduce_threads(team_, own, operand.layout(), 1, maximum);
    const Tile lower = map(scales_, largest, [](Value scale, Value x) {
      return select(x * scale > kLargest, ir::inverse_power_of_two(x) * kAimed, scale);
    });
    const Tile ratios = lower * map(scales_, ir::inverse_power_of_two);
    sums = through(product, through(product, sums) * ratios);
    scales_ = lower;
  });
  return operand * scales_;
}

Tile RowScales::undo(const Tile& sums) const {
  return sums * map(scales_, ir::inverse_power_of_two);
}

Tile as_operand(const Team& team, const Tile& weights, DType dtype, const Layout& layout) {
  const Target& target = team.target();
  const Tile pairs = weights.rearranged(weights.layout(), 2);
  const bool by_hand = dtype == DType::BF16 && !target.has(Feature::PackedConversions);
  return relayout(team, by_hand ? map(pairs, rounded_to_bf16) : convert(pairs, dtype), layout);
}

}  // namespace rocke::attention
