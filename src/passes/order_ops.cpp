#include "passes/passes.h"

namespace rocke {
namespace {

using namespace ir;

class Orderer {
 public:
  explicit Orderer(const KernelDef& kernel) : waiting_(kernel.types.size()) {}

  void run(Region& region) {
    std::vector<Op> ordered;
    ordered.reserve(region.ops.size());
    for (Op& op : region.ops) {
      if (info(op.code).effect <= Effect::Partial) {
        waiting_[op.results[0]] = {&op, &ordered};
        continue;
      }
      for (const ValueId operand : op.operands) place(operand);
      for (Region& inner : op.regions) run(inner);
      ordered.push_back(std::move(op));
    }
    region.ops = std::move(ordered);
  }

 private:
  // A pure op that nothing has used yet, and the list that its region is becoming.
  struct Waiting {
    Op* op = nullptr;
    std::vector<Op>* home = nullptr;
  };

  // With a stack of its own, since a chain of pure ops can be as long as the kernel.
  void place(ValueId root) {
    if (!waiting_[root].op) return;
    stack_.assign({{root, 0}});
    while (!stack_.empty()) {
      auto& [value, next] = stack_.back();
      Waiting& entry = waiting_[value];
      if (next < entry.op->operands.size()) {
        if (const ValueId operand = entry.op->operands[next++]; waiting_[operand].op)
          stack_.emplace_back(operand, 0);
        continue;
      }
      entry.home->push_back(std::move(*entry.op));
      entry = {};
      stack_.pop_back();
    }
  }

  std::vector<Waiting> waiting_;
  std::vector<std::pair<ValueId, size_t>> stack_;
};

}  // namespace

void order_ops(KernelDef& kernel) { Orderer(kernel).run(kernel.body); }

}  // namespace rocke
