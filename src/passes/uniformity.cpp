#include "passes/uniformity.h"

#include <algorithm>

namespace rocke {
namespace {

using namespace ir;
using enum Opcode;

class Analysis {
 public:
  explicit Analysis(const KernelDef& kernel) : variation_(kernel.types.size()) {}

  std::vector<Varies> run(const Region& body) && {
    // What a loop yields reaches its arguments in the next round.
    do {
      changed_ = false;
      visit(body);
    } while (changed_);
    return std::move(variation_);
  }

 private:
  void raise(ValueId value, Varies to) {
    changed_ |= to > variation_[value];
    variation_[value] = std::max(variation_[value], to);
  }

  Varies of_result(const Op& op) const {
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

  void visit(const Region& region) {
    for (const Op& op : region.ops) {
      if (!op.regions.empty())
        visit_control_flow(op);
      else if (!op.results.empty())
        raise(op.results[0], of_result(op));
    }
  }

  void visit_control_flow(const Op& op) {
    const size_t count = op.results.size();
    if (op.code == For)
      raise(op.regions[0].arguments[0],
            std::max(variation_[op.operands[0]], variation_[op.operands[2]]));
    for (size_t i = 0; i < count; ++i) {
      Varies carried = variation_[op.regions.back().ops.back().operands[i]];
      const ValueId other = op.code == If ? op.regions[0].ops.back().operands[i]
                                          : op.operands[op.operands.size() - count + i];
      carried = std::max(carried, variation_[other]);
      for (const Region& region : op.regions)
        if (op.code != If) raise(region.arguments[region.arguments.size() - count + i], carried);
      raise(op.results[i], std::max(carried, control_of(op, variation_)));
    }
    for (const Region& region : op.regions) visit(region);
  }

  std::vector<Varies> variation_;
  bool changed_ = false;
};

}  // namespace

std::vector<Varies> find_variation(const KernelDef& kernel) {
  return Analysis(kernel).run(kernel.body);
}

Varies control_of(const Op& op, const std::vector<Varies>& variation) {
  if (op.code == While) return variation[op.regions[0].ops.back().operands[0]];
  if (op.code == If) return variation[op.operands[0]];
  return std::max(
      {variation[op.operands[0]], variation[op.operands[1]], variation[op.operands[2]]});
}

}  // namespace rocke
