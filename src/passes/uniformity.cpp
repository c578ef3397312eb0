#include "passes/uniformity.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "support/numbers.h"

namespace rocke {

using namespace ir;
using enum Opcode;

Uniformity::Uniformity(const KernelDef& kernel) { run(kernel); }

Uniformity::Uniformity(AffineAnalysis& affine, std::set<ValueId> common)
    : affine_(&affine), common_(std::move(common)) {
  run(affine.kernel());
}

void Uniformity::run(const KernelDef& kernel) {
  variation_.resize(kernel.types.size());
  // What a loop yields reaches its arguments in the next round.
  do {
    changed_ = false;
    visit(kernel.body);
  } while (changed_);
}

void Uniformity::raise(ValueId value, Varies to) {
  if (affine_ && to == Varies::ByWave && affine_->threads() <= affine_->wave_size()) return;
  changed_ |= to > variation_[value];
  variation_[value] = std::max(variation_[value], to);
}

Varies Uniformity::of(Unknown unknown) const {
  if (!unknown.is_progress) return of(unknown.value);
  const Op& loop = *affine_->owner(unknown.value);
  return loop.code == For ? of(loop.operands[2]) : Varies::Never;
}

// Of form / by, rounded down, where `by` divides the factors. With 0, of its sign.
Varies Uniformity::of_quotient(const Affine& form, int64_t by) const {
  Varies most = Varies::Never;
  for (const auto& [unknown, factor] : form.terms) most = std::max(most, of(unknown));
  const auto part = [&](int thread) -> int64_t {
    return by == 0 ? form.at(thread) < 0 : floor_div(form.at(thread), by);
  };
  for (int i = 1; form.by_thread && most != Varies::ByLane && i < affine_->threads(); ++i)
    if (part(i) != part(i - 1))
      most = i % affine_->wave_size() == 0 ? Varies::ByWave : Varies::ByLane;
  return most;
}

// With a step, also of how many steps from a stay below b.
Varies Uniformity::of_less(ValueId a, ValueId b, bool or_equal, int64_t step) const {
  std::optional<Affine> gap = affine_->sum(affine_->of(a), affine_->of(b), -1);
  if (!gap) return Varies::ByLane;
  if (or_equal) --gap->constant;
  return of_quotient(*gap, std::gcd(gap->stride(), step));
}

// The bits of a lane's index that the value does not depend on, after steps of a reduction such as
// x + butterfly(x, bit).
int Uniformity::agreeing_lanes(ValueId value, int depth) const {
  const auto bare = [&](ValueId each) {
    const Op* maker = affine_->maker(each);
    return maker && maker->code == Bitcast ? maker->operands[0] : each;
  };
  constexpr auto kCommutative =
      std::to_array({Add, Mul, And, Or, Xor, Smin, Smax, Umin, Umax, Fadd, Fmul, Fmin, Fmax});
  const Op* op = affine_->maker(value);
  if (!op || depth == 8 || std::ranges::count(kCommutative, op->code) == 0) return 0;
  for (const int side : {0, 1}) {
    const Op* exchange = affine_->maker(bare(op->operands[side]));
    const ValueId own = bare(op->operands[1 - side]);
    if (!exchange || (exchange->code != Butterfly && exchange->code != Shuffle) ||
        bare(exchange->operands[0]) != own)
      continue;
    const Affine* lanes = exchange->code == Shuffle ? &affine_->of(exchange->operands[1]) : nullptr;
    const int64_t bit = lanes ? lanes->at(0) : exchange->attributes[0];
    bool fits =
        is_power_of_two(bit) && bit < affine_->wave_size() && (!lanes || lanes->terms.empty());
    for (int i = 0; fits && lanes && i < affine_->threads(); ++i)
      fits = lanes->at(i) == (i % affine_->wave_size() ^ bit);
    if (fits) return static_cast<int>(bit) | agreeing_lanes(op->operands[1 - side], depth + 1);
  }
  return 0;
}

Varies Uniformity::refined(const Op& op) const {
  const ValueId result = op.results[0];
  if (common_.contains(result)) return Varies::Never;
  if (op.code == Opaque) return of(op.operands[0]);
  if (op.code == AtomicLoad) return std::max(of(op.operands[0]), Varies::ByWave);
  if (op.code == Shuffle) return std::max(of(op.operands[1]), Varies::ByWave);
  if (agreeing_lanes(result, 0) == affine_->wave_size() - 1) return Varies::ByWave;
  const Type type = affine_->kernel().types[result];
  if (!type.is_integer() || type.count != 1) return Varies::ByLane;
  const Affine& form = affine_->of(result);
  if (!form.terms.contains({result})) return of_quotient(form, 1);
  if (op.code == And) {
    // The bits below the mask's lowest do not count.
    const Affine &x = affine_->of(op.operands[0]), &mask = affine_->of(op.operands[1]);
    const int64_t low = mask.terms.empty() && !mask.by_thread ? mask.constant % (1 << 30) : 0;
    if (low != 0) return of_quotient(x, std::gcd(x.stride(), low & -low));
  }
  if (op.code == Div || op.code == Udiv || op.code == Ashr || op.code == Lshr) {
    // Those who agree on x / a agree on x / (a * b).
    const Affine &x = affine_->of(op.operands[0]), &by = affine_->of(op.operands[1]);
    int64_t unit = std::gcd(by.stride(), by.constant);
    if (op.code == Ashr || op.code == Lshr)
      unit = by.terms.empty() && unit < 31 ? int64_t{1} << unit : 0;
    if (unit > 0 && !by.by_thread)
      return std::max(of(op.operands[1]), of_quotient(x, std::gcd(x.stride(), unit)));
  }
  if (op.code == CmpLt || op.code == CmpGe || op.code == CmpUlt)
    return of_less(op.operands[0], op.operands[1], false);
  if (op.code == CmpLe || op.code == CmpGt || op.code == CmpUle)
    return of_less(op.operands[0], op.operands[1], true);
  return Varies::ByLane;
}

Varies Uniformity::of_result(const Op& op) const {
  Varies most = Varies::Never;
  for (const ValueId operand : op.operands) most = std::max(most, variation_[operand]);
  switch (op.code) {
    case ThreadIdX:
    case ThreadIdY:
    case ThreadIdZ:
    case LaneId:
    case LdsLoadTransposed:
    case Ldmatrix:
    case LdmatrixTransposed: return Varies::ByLane;
    case Uniform:
    case ReadLane: return std::min(most, Varies::ByWave);
    case Ballot: return Varies::ByWave;
    default: break;
  }
  const Effect effect = info(op.code).effect;
  return effect == Effect::Lanes || effect == Effect::Write ? Varies::ByLane : most;
}

void Uniformity::visit(const Region& region) {
  for (const Op& op : region.ops) {
    if (!op.regions.empty()) {
      visit_control_flow(op);
    } else if (!op.results.empty()) {
      const Varies most = of_result(op);
      const bool may_fall = affine_ && most > variation_[op.results[0]];
      raise(op.results[0], may_fall ? std::min(most, refined(op)) : most);
    }
  }
}

void Uniformity::visit_control_flow(const Op& op) {
  const size_t count = op.results.size();
  if (op.code == For)
    raise(op.regions[0].arguments[0],
          std::max(variation_[op.operands[0]], variation_[op.operands[2]]));
  const Varies control = control_of(op);
  for (size_t i = 0; i < count; ++i) {
    Varies carried = variation_[op.regions.back().ops.back().operands[i]];
    const ValueId other = op.code == If ? op.regions[0].ops.back().operands[i]
                                        : op.operands[op.operands.size() - count + i];
    carried = std::max(carried, variation_[other]);
    for (const Region& region : op.regions)
      if (op.code != If) raise(region.arguments[region.arguments.size() - count + i], carried);
    raise(op.results[i], std::max(carried, control));
  }
  for (const Region& region : op.regions) visit(region);
}

Varies Uniformity::control_of(const Op& op) const {
  const Varies most = rocke::control_of(op, variation_);
  if (!affine_ || op.code != For || most == Varies::Never) return most;
  const Affine& step = affine_->of(op.operands[2]);
  const int64_t unit = std::gcd(step.stride(), step.constant);
  if (step.by_thread || unit <= 0) return most;
  return std::min(
      most, std::max(of(op.operands[2]), of_less(op.operands[0], op.operands[1], false, unit)));
}

std::vector<Varies> find_variation(const KernelDef& kernel) {
  return Uniformity(kernel).by_value();
}

Varies control_of(const Op& op, const std::vector<Varies>& variation) {
  if (op.code == While) return variation[op.regions[0].ops.back().operands[0]];
  if (op.code == If) return variation[op.operands[0]];
  return std::max(
      {variation[op.operands[0]], variation[op.operands[1]], variation[op.operands[2]]});
}

}  // namespace rocke
