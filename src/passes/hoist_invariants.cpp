#include <algorithm>

#include "passes/passes.h"

namespace rocke {
namespace {

using namespace ir;

bool is_loop(const Op& op) { return op.code == Opcode::For || op.code == Opcode::While; }

class Hoister {
 public:
  explicit Hoister(const KernelDef& kernel) : varies_(kernel.types.size()) {}

  // Whether the region holds a loop.
  bool run(Region& region) {
    bool any_loop = false;
    std::vector<Op> ops;
    ops.reserve(region.ops.size());
    for (Op& op : region.ops) {
      bool nested = false;
      for (Region& inner : op.regions) nested |= run(inner);
      if (is_loop(op) && !nested)
        for (Region& body : op.regions) hoist(body, ops);
      any_loop |= nested || is_loop(op);
      ops.push_back(std::move(op));
    }
    region.ops = std::move(ops);
    return any_loop;
  }

 private:
  void hoist(Region& body, std::vector<Op>& before) {
    for (const ValueId argument : body.arguments) varies_[argument] = true;
    std::vector<Op> staying;
    for (Op& op : body.ops) {
      const bool moves = info(op.code).effect == Effect::Pure &&
                         std::ranges::none_of(op.operands, [&](ValueId v) { return varies_[v]; });
      for (const ValueId result : op.results) varies_[result] = !moves;
      (moves ? before : staying).push_back(std::move(op));
    }
    body.ops = std::move(staying);
  }

  std::vector<bool> varies_;
};

}  // namespace

void hoist_invariants(KernelDef& kernel) { Hoister(kernel).run(kernel.body); }

}  // namespace rocke
