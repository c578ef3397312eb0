#include "passes/uniformity.h"

#include <algorithm>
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

Varies Uniformity::refined(const Op& op) const {
  const ValueId result = op.results[0];
  if (common_.contains(result)) return Varies::Never;
  if (op.code == Opaque) return of(op.operands[0]);
  if (op.code == AtomicLoad) return std::max(of(op.operands[0]), Varies::ByWave);
  if (op.code == Shuffle) return std::max(of(op.operands[1]), Varies::ByWave);
  const Type type = affine_->kernel().types[result];
  if (!type.is_integer() || type.count != 1) return Varies::ByLane;
  const Affine& form = affine_->of(result);
  if (!form.terms.contains({result})) return of_quotient(form, 1);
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
  if (!step.terms.empty() || step.by_thread || step.constant <= 0) return most;
  return std::min(most, of_less(op.operands[0], op.operands[1], false, step.constant));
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
