#include <algorithm>

#include "ir/typing.h"
#include "passes/passes.h"

namespace rocke {
namespace {

using namespace ir;

// A `for` has three operands, and one region argument, before those that it carries.
size_t own_operands(const Op& op) { return op.code == Opcode::For ? 3 : op.code == Opcode::If; }
size_t own_arguments(const Op& op) { return op.code == Opcode::For; }

// The regions whose yields become the op's results: all but a while's condition.
bool yields_results(const Op& op, const Region& region) {
  return op.code != Opcode::While || &region != op.regions.data();
}

class Sweeper {
 public:
  explicit Sweeper(const KernelDef& kernel) : live_(kernel.types.size()) {}

  void run(Region& body) {
    // A value that a loop carries becomes live one round after its first use is found.
    do {
      changed_ = false;
      mark(body);
    } while (changed_);
    sweep(body);
  }

 private:
  void need(ValueId value) { live_[value] = true; }

  bool is_needed(const Op& op) const {
    if (std::ranges::any_of(op.results, [&](ValueId v) { return live_[v]; })) return true;
    if (op.code == Opcode::While) return true;  // it may be waiting for another workgroup
    if (!is_control_flow(op.code)) return info(op.code).effect == Effect::Write;
    return std::ranges::any_of(op.regions, [&](const Region& region) {
      return std::ranges::any_of(region.ops, [&](const Op& inner) { return is_needed(inner); });
    });
  }

  void mark(const Region& region) {
    for (auto op = region.ops.rbegin(); op != region.ops.rend(); ++op) {
      if (!is_needed(*op)) continue;
      if (op->regions.empty())
        for (const ValueId operand : op->operands) need(operand);
      else
        mark_control_flow(*op);
    }
  }

  void mark_control_flow(const Op& op) {
    for (const Region& region : op.regions) {
      const std::vector<ValueId>& yields = region.ops.back().operands;
      for (size_t i = 0; i < yields.size(); ++i)
        if (!yields_results(op, region) || live_[op.results[i]]) need(yields[i]);
      mark(region);
      for (size_t i = own_arguments(op); i < region.arguments.size(); ++i) {
        const ValueId result = op.results[i - own_arguments(op)];
        if (!live_[region.arguments[i]] || live_[result]) continue;
        need(result);
        changed_ = true;
      }
    }
    for (size_t i = 0; i < op.operands.size(); ++i)
      if (i < own_operands(op) || live_[op.results[i - own_operands(op)]]) need(op.operands[i]);
  }

  void sweep(Region& region) {
    std::erase_if(region.ops,
                  [&](const Op& op) { return op.code != Opcode::Yield && !is_needed(op); });
    for (Op& op : region.ops) {
      if (op.regions.empty()) continue;
      const std::vector<ValueId> results = op.results;
      const auto drop_dead = [&](std::vector<ValueId>& values, size_t own) {
        size_t kept = own;
        for (size_t i = own; i < values.size(); ++i)
          if (live_[results[i - own]]) values[kept++] = values[i];
        values.resize(kept);
      };
      drop_dead(op.results, 0);
      drop_dead(op.operands, own_operands(op));
      for (Region& inner : op.regions) {
        drop_dead(inner.arguments, own_arguments(op));
        if (yields_results(op, inner)) drop_dead(inner.ops.back().operands, 0);
        sweep(inner);
      }
    }
  }

  std::vector<bool> live_;
  bool changed_ = false;
};

}  // namespace

void remove_dead_code(KernelDef& kernel) { Sweeper(kernel).run(kernel.body); }

}  // namespace rocke
