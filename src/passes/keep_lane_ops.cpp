#include <utility>

#include "passes/passes.h"

namespace rocke {
namespace {

using namespace ir;

bool may_sink(const Op& op) {
  const std::string& name = info(op.code).name;
  return name.starts_with("wmma") || name.starts_with("mfma_scale") ||
         op.code == Opcode::SwapRows || op.code == Opcode::SwapLanes;
}

// An op that nothing in its run holds in place.
struct Loose {
  ValueId result;
  size_t end;  // of the run
};

class LaneOps {
 public:
  explicit LaneOps(KernelDef& kernel) : kernel_(kernel), needed_in_(kernel.types.size(), -1) {}

  // Goes backwards through each run of ops that has no control flow.
  void run(Region& region, bool is_branch) {
    std::vector<Op>& ops = region.ops;
    std::vector<Loose> loose;
    size_t end = is_branch ? ops.size() - 1 : ops.size();
    ++run_;
    for (size_t at = ops.size(); at-- > 0;) {
      Op& op = ops[at];
      if (!op.regions.empty()) {
        for (Region& inner : op.regions) run(inner, op.code == Opcode::If);
        end = at;
        ++run_;
      }
      if (!op.regions.empty() || op.code == Opcode::Yield) continue;
      const Effect effect = info(op.code).effect;
      const bool needed = !op.results.empty() && needed_in_[op.results[0]] == run_;
      if (needed || effect == Effect::Lanes || effect == Effect::Write)
        for (const ValueId operand : op.operands) needed_in_[operand] = run_;
      if (!needed && end < ops.size() && may_sink(op)) loose.push_back({op.results[0], end});
    }
    if (!loose.empty()) keep(ops, std::move(loose));
  }

 private:
  void keep(std::vector<Op>& ops, std::vector<Loose> loose) {
    for (size_t at = 0; Op& op : std::exchange(ops, {})) {
      for (; !loose.empty() && loose.back().end == at; loose.pop_back()) {
        const ValueId result = loose.back().result;
        const Type type = kernel_.types[result];
        const ValueId first = type.count == 1 ? result : kernel_.new_value(type.element);
        if (first != result)
          ops.push_back({Opcode::Slice, {result}, {0}, {first}, {}, op.location});
        ops.push_back({Opcode::Keep, {first}, {}, {}, {}, op.location});
      }
      ops.push_back(std::move(op));
      ++at;
    }
  }

  KernelDef& kernel_;
  int run_ = 0;
  std::vector<int> needed_in_;  // the last run in which an op that stays in place needs the value
};

}  // namespace

void keep_lane_ops(KernelDef& kernel) { LaneOps(kernel).run(kernel.body, false); }

}  // namespace rocke
