#include "passes/affine.h"

#include <algorithm>
#include <numeric>

#include "passes/fold.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace ir;

constexpr int kDeepestSum = 48;
// With a larger factor, a few thousand of an unknown would wrap an i32.
constexpr int64_t kLargestFactor = 1 << 20;
constexpr int64_t kLargestConstant = int64_t{1} << 40;
constexpr int64_t kMostCells = 1 << 24;

std::optional<int64_t> constant_in(const Affine& form) {
  return form.terms.empty() && !form.by_thread ? std::optional(form.constant) : std::nullopt;
}

}  // namespace

Interval operator+(Interval a, Interval b) {
  constexpr int64_t kEnd = Interval::kUnbounded;
  return {a.low == -kEnd || b.low == -kEnd ? -kEnd : std::clamp(a.low + b.low, -kEnd, kEnd),
          a.high == kEnd || b.high == kEnd ? kEnd : std::clamp(a.high + b.high, -kEnd, kEnd)};
}

Interval operator*(Interval a, int64_t factor) {
  if (factor == 0) return {0, 0};
  const auto times = [&](int64_t end) {
    if (std::abs(end) < Interval::kUnbounded / std::abs(factor)) return end * factor;
    return (end < 0) != (factor < 0) ? -Interval::kUnbounded : Interval::kUnbounded;
  };
  return factor > 0 ? Interval{times(a.low), times(a.high)} : Interval{times(a.high), times(a.low)};
}

int64_t Affine::stride() const {
  int64_t common = 0;
  for (const auto& [unknown, factor] : terms) common = std::gcd(common, factor);
  return common;
}

AffineAnalysis::AffineAnalysis(const KernelDef& kernel, int threads, int wave_size)
    : kernel_(kernel),
      threads_(threads),
      wave_size_(wave_size),
      makers_(kernel.types.size()),
      owners_(kernel.types.size()),
      loops_(kernel.types.size()),
      first_equal_(kernel.types.size()) {
  std::iota(first_equal_.begin(), first_equal_.end(), 0);
  nesting_[nullptr] = {nullptr, 0};
  index(kernel.body, nullptr);
}

void AffineAnalysis::index(const Region& region, const Op* loop) {
  for (const Op& op : region.ops) {
    const bool repeats = op.code == Opcode::For || op.code == Opcode::While;
    if (repeats) nesting_[&op] = {loop, nesting_[loop].depth + 1};
    for (const Region& inner : op.regions) {
      for (const ValueId argument : inner.arguments) owners_[argument] = loops_[argument] = &op;
      index(inner, repeats ? &op : loop);
    }
    for (const ValueId result : op.results) {
      makers_[result] = &op;
      loops_[result] = loop;
    }
    if (info(op.code).effect > Effect::Partial || op.code == Opcode::Undefined) continue;
    const ValueId result = op.results[0];
    const Type type = kernel_.types[result];
    std::vector<int64_t> key = op.attributes;
    key.insert(key.end(), {static_cast<int>(op.code), static_cast<int>(type.element), type.count});
    loops_[result] = nullptr;
    for (const ValueId operand : op.operands) {
      key.push_back(first_equal_[operand]);
      if (nesting_[loops_[operand]].depth > nesting_[loops_[result]].depth)
        loops_[result] = loops_[operand];
    }
    if (type.is_integer())
      first_equal_[result] = computations_.try_emplace(std::move(key), result).first->second;
  }
}

const Op* AffineAnalysis::loop_of(Unknown unknown) const { return loops_[unknown.value]; }

bool AffineAnalysis::is_within(const Op* inner, const Op& loop) const {
  while (inner && inner != &loop) inner = nesting_.at(inner).outer;
  return inner != nullptr;
}

Affine AffineAnalysis::unknown(ValueId value, int64_t factor) const {
  return {{{{value}, factor}}};
}

Affine AffineAnalysis::tabled(Affine form, std::vector<int64_t> values) const {
  const bool alike = std::ranges::count(values, values[0]) == threads_;
  form.constant = alike ? values[0] : 0;
  form.by_thread = alike ? nullptr : std::make_shared<std::vector<int64_t>>(std::move(values));
  return form;
}

std::optional<Affine> AffineAnalysis::sum(const Affine& a, const Affine& b, int64_t factor) const {
  const auto is_large = [&](const Affine& form) {
    const Interval known = range({{}, form.constant, form.by_thread});
    return known.low < -kLargestConstant || known.high > kLargestConstant;
  };
  if (factor < -kLargestFactor || factor > kLargestFactor || is_large(a) || is_large(b))
    return std::nullopt;
  Affine result = a;
  for (const auto& [unknown, own] : b.terms) {
    const int64_t total = result.terms[unknown] += own * factor;
    if (std::abs(total) > kLargestFactor) return std::nullopt;
    if (total == 0) result.terms.erase(unknown);
  }
  result.constant += b.constant * factor;
  if (!b.by_thread) return result;
  std::vector<int64_t> values(threads_);
  for (int i = 0; i < threads_; ++i) values[i] = a.at(i) + b.at(i) * factor;
  return tabled(std::move(result), std::move(values));
}

Interval AffineAnalysis::range(Unknown unknown) const {
  const auto found = ranges_.find(unknown);
  if (found != ranges_.end()) return found->second;
  return unknown.is_progress ? Interval{.low = 0} : Interval{};
}

Interval AffineAnalysis::range(const Affine& form) const {
  const auto bounded = [](int64_t x) {
    return std::clamp(x, -Interval::kUnbounded, Interval::kUnbounded);
  };
  Interval total{bounded(form.constant), bounded(form.constant)};
  if (form.by_thread) {
    const auto [low, high] = std::ranges::minmax(*form.by_thread);
    total = total + Interval{bounded(low), bounded(high)};
  }
  for (const auto& [unknown, factor] : form.terms) total = total + range(unknown) * factor;
  return total;
}

const Affine& AffineAnalysis::of(ValueId value, int depth) {
  value = first_equal_[value];
  if (const auto found = known_.find(value); found != known_.end()) return found->second;
  const Type type = kernel_.types[value];
  std::optional<Affine> form;
  if (depth < kDeepestSum && type.is_integer() && type.count == 1)
    form = makers_[value] ? of_op(*makers_[value], depth + 1) : of_argument(value, depth + 1);
  if (form && form->by_thread.use_count() == 1 && (cells_ += threads_) > kMostCells) form.reset();
  return known_.try_emplace(value, form.value_or(unknown(value))).first->second;
}

// An op whose operands are known in each thread.
std::optional<Affine> AffineAnalysis::evaluated(const Op& op,
                                                const std::vector<const Affine*>& x) const {
  const bool varies =
      std::ranges::any_of(x, [](const Affine* each) { return each->by_thread != nullptr; });
  const int width = kernel_.types[op.results[0]].bits();
  std::vector<int64_t> values;
  for (int i = 0; i < (varies ? threads_ : 1); ++i) {
    const std::optional<int64_t> result = op.code == Opcode::Select
                                              ? x[x[0]->at(i) != 0 ? 1 : 2]->at(i)
                                              : fold_integers(op.code, x[0]->at(i), x.back()->at(i),
                                                              kernel_.types[op.operands[0]].bits());
    if (!result) return std::nullopt;
    values.push_back(sign_extend(*result, width));
  }
  return varies ? tabled({}, std::move(values)) : Affine{{}, values[0]};
}

std::optional<Affine> AffineAnalysis::divided(const Affine& x, int64_t by, bool remainder) const {
  if (by <= 0 || x.stride() % by != 0) return std::nullopt;
  Affine result;
  if (!remainder)
    for (const auto& [unknown, factor] : x.terms) result.terms[unknown] = factor / by;
  std::vector<int64_t> values(threads_);
  for (int i = 0; i < threads_; ++i)
    values[i] = remainder ? x.at(i) - floor_div(x.at(i), by) * by : floor_div(x.at(i), by);
  return tabled(std::move(result), std::move(values));
}

std::optional<Affine> AffineAnalysis::of_op(const Op& op, int depth) {
  using enum Opcode;
  if (op.code == Const) return Affine{{}, op.attributes[0]};
  if (op.code == ThreadIdX || op.code == LaneId) {
    std::vector<int64_t> values(threads_);
    for (int i = 0; i < threads_; ++i) values[i] = op.code == LaneId ? i % wave_size_ : i;
    return tabled({}, std::move(values));
  }
  if (op.code == BlockIdX || op.code == BlockIdY || op.code == BlockIdZ)
    ranges_[{op.results[0]}] = {.low = 0};
  if (op.code == BlockDimX) return unknown(op.results[0], wave_size_);
  const bool passes_on = op.code == Uniform || op.code == Opaque;
  if (op.operands.empty() || (!passes_on && info(op.code).effect > Effect::Partial))
    return std::nullopt;
  std::vector<const Affine*> x;
  for (const ValueId operand : op.operands) x.push_back(&of(operand, depth));
  if (op.code == Opaque) return *x[0];
  if (op.code == Uniform) {
    // The first lane's value is each lane's own where the lanes of a wave agree.
    for (int i = 0; i < threads_; ++i)
      if (x[0]->at(i) != x[0]->at(i - i % wave_size_)) return std::nullopt;
    return x[0]->terms.empty() ? std::optional(*x[0]) : std::nullopt;
  }
  if (std::ranges::all_of(x, [](const Affine* each) { return each->terms.empty(); }))
    return evaluated(op, x);
  const int width = kernel_.types[op.results[0]].bits();
  if (width < 32 || kernel_.types[op.operands.back()].bits() < 32) return std::nullopt;

  if (op.code == Mul && constant_in(*x[0])) std::swap(x[0], x[1]);
  const int64_t constant = constant_in(*x.back()).value_or(0);
  const bool shifts = constant_in(*x.back()) && constant >= 0 && constant < 31;
  const auto within = [&](int64_t high, std::optional<Affine> form) {
    if (!form && high >= 0) ranges_[{op.results[0]}] = {0, high};
    return form;
  };
  switch (op.code) {
    case Sext:
    case Trunc: return *x[0];
    case Add: return sum(*x[0], *x[1]);
    case Or:
      // It adds, if one side is a multiple of a power of two that the other stays under.
      for (const int high : {0, 1}) {
        const int64_t unit = std::gcd(x[high]->stride(), x[high]->constant);
        const Interval low = range(*x[1 - high]);
        if (!x[high]->by_thread && low.low >= 0 && low.high < (unit & -unit))
          return sum(*x[0], *x[1]);
      }
      return std::nullopt;
    case Sub: return sum(*x[0], *x[1], -1);
    case Shl: return shifts ? sum({}, *x[0], int64_t{1} << constant) : std::nullopt;
    case Ashr:
    case Lshr: return shifts ? divided(*x[0], int64_t{1} << constant, false) : std::nullopt;
    case Div:
    case Udiv: return divided(*x[0], constant, false);
    case Mod: return divided(*x[0], constant, true);
    case Umod:
      if (constant <= 0 || constant > kLargestConstant) return std::nullopt;
      return within(constant - 1, divided(*x[0], constant, true));
    case And:
      if (constant <= 0 || constant > kLargestConstant) return std::nullopt;
      return within(constant, is_power_of_two(constant + 1) ? divided(*x[0], constant + 1, true)
                                                            : std::nullopt);
    case Mul: {
      if (constant_in(*x[1])) return sum({}, *x[0], constant);
      int64_t factor = 1;
      for (const Affine* each : x)
        if (!each->by_thread && each->constant == 0) factor *= each->stride();
      if (factor > kLargestFactor) return std::nullopt;
      return unknown(op.results[0], factor);
    }
    default: return std::nullopt;
  }
}

// By how much `next` exceeds `argument`.
std::optional<Affine> AffineAnalysis::increment(ValueId next, ValueId argument, int depth) {
  std::optional<Affine> total = Affine();
  for (; total && next != argument; ++depth) {
    const Op* op = makers_[next];
    if (depth > kDeepestSum || !op || (op->code != Opcode::Add && op->code != Opcode::Sub))
      return std::nullopt;
    total = sum(*total, of(op->operands[1], depth), op->code == Opcode::Add ? 1 : -1);
    next = op->operands[0];
  }
  return total;
}

std::optional<Affine> AffineAnalysis::of_argument(ValueId value, int depth) {
  const Op* loop = owners_[value];
  if (!loop || kernel_.types[value].bits() < 32) return std::nullopt;
  const Region& body = loop->regions.back();
  const auto found = std::ranges::find(body.arguments, value);
  if (found == body.arguments.end()) return std::nullopt;
  const Affine progress{{{progress_of(*loop), 1}}};
  if (loop->code == Opcode::While || found != body.arguments.begin()) {
    const auto from_end = body.arguments.end() - found;
    const std::optional<Affine> step =
        increment(*(body.ops.back().operands.end() - from_end), value, depth);
    if (!step || step->by_thread) return std::nullopt;
    const Affine& start = of(*(loop->operands.end() - from_end), depth);
    // Under a step that is not constant, a loop's progress counts its units and not the rounds.
    if (constant_in(*step) &&
        (loop->code == Opcode::While || constant_in(of(loop->operands[2], depth))))
      return sum(start, progress, step->constant);
    return sum(start, unknown(value), std::gcd(step->stride(), step->constant));
  }
  const Affine& lower = of(loop->operands[0], depth);
  const Affine& step = of(loop->operands[2], depth);
  if (step.by_thread || step.constant < -kLargestFactor || step.constant > kLargestFactor)
    return std::nullopt;
  const int64_t unit = std::gcd(step.stride(), step.constant);
  if (unit == 0) return std::nullopt;
  if (const auto span = sum(of(loop->operands[1], depth), lower, -1); span && span->terms.empty())
    ranges_[progress_of(*loop)] = {0, std::max<int64_t>(range(*span).high - 1, 0) / unit};
  return sum(lower, progress, unit);
}

void AffineAnalysis::keep_threads(std::vector<bool>& threads, ValueId condition, bool wanted,
                                  int depth) {
  if (const Affine& form = of(condition); form.terms.empty()) {
    for (int i = 0; i < threads_; ++i)
      if ((form.at(i) != 0) != wanted) threads[i] = false;
    return;
  }
  constexpr int kDeepestCondition = 8;
  const Op* op = makers_[condition];
  if (!op || depth == kDeepestCondition || op->code != (wanted ? Opcode::And : Opcode::Or)) return;
  for (const ValueId operand : op->operands) keep_threads(threads, operand, wanted, depth + 1);
}

}  // namespace rocke
