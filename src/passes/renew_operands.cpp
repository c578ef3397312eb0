#include <algorithm>

#include "passes/passes.h"

namespace rocke {
namespace {

using namespace ir;

class OperandRenewer {
 public:
  explicit OperandRenewer(KernelDef& kernel) : kernel_(kernel), depths_(kernel.types.size()) {}

  // `depth` counts the loops around the region.
  void visit(Region& region, int depth) {
    const bool multiplies = std::ranges::any_of(region.ops, [](const Op& op) {
      return info(op.code).name.starts_with("wgmma") && info(op.code).name.ends_with("_registers");
    });
    std::vector<Op> ops;
    std::optional<ValueId> zero;
    for (Op& op : region.ops) {
      int deepest = depth_of(op, depth);
      if (multiplies && op.code == Opcode::Opaque && deepest < depth &&
          kernel_.types[op.results[0]] == DType::I32) {
        if (!zero) zero = hidden_zero(ops);
        op.operands[0] = append(ops, Opcode::Xor, {op.operands[0], *zero});
        deepest = depth;
      }
      for (const ValueId result : op.results) depths_[result] = deepest;
      ops.push_back(std::move(op));
    }
    region.ops = std::move(ops);
  }

 private:
  // Of the innermost loop whose rounds can change the op's results.
  int depth_of(Op& op, int depth) {
    int deepest = 0;
    for (const ValueId operand : op.operands) deepest = std::max(deepest, depths_[operand]);
    const bool repeats = op.code == Opcode::For || op.code == Opcode::While;
    for (Region& inner : op.regions) {
      const std::vector<ValueId> yields = op.regions.back().ops.back().operands;
      for (const ValueId argument : inner.arguments)
        depths_[argument] = std::ranges::count(yields, argument) > 0 ? depth : depth + 1;
      visit(inner, depth + (repeats ? 1 : 0));
      for (const ValueId value : inner.ops.back().operands)
        deepest = std::max(deepest, depths_[value]);
    }
    const Effect effect = info(op.code).effect;
    const bool stays =
        effect == Effect::Pure || effect == Effect::Partial || op.code == Opcode::Opaque ||
        op.code == Opcode::If ||
        (effect == Effect::Read && kernel_.types[op.operands[0]].space != Space::Lds);
    return stays ? std::min(deepest, depth) : depth;
  }

  ValueId append(std::vector<Op>& ops, Opcode code, std::vector<ValueId> operands,
                 std::vector<int64_t> attributes = {}) {
    ops.push_back(
        {code, std::move(operands), std::move(attributes), {kernel_.new_value(DType::I32)}});
    return ops.back().results[0];
  }

  // ptxas neither knows the range of what a lane reads from another, nor moves that read.
  ValueId hidden_zero(std::vector<Op>& ops) {
    const ValueId thread = append(ops, Opcode::Uniform, {append(ops, Opcode::ThreadIdX, {})});
    return append(ops, Opcode::Lshr, {thread, append(ops, Opcode::Const, {}, {16})});
  }

  KernelDef& kernel_;
  std::vector<int> depths_;
};

}  // namespace

void renew_operands(KernelDef& kernel) { OperandRenewer(kernel).visit(kernel.body, 0); }

}  // namespace rocke
