#include "ir/lds_arrays.h"

#include <algorithm>

namespace rocke::ir {

void mark_lds_arrays(KernelDef& kernel, std::span<const ValueId> bases) {
  if (bases.empty()) return;
  constexpr int kUnreached = -2;
  const auto in_lds = [&](ValueId value) { return kernel.types[value].space == Space::Lds; };
  std::vector<int> arrays(kernel.types.size(), kUnreached);
  std::vector<std::vector<ValueId>> derived(kernel.types.size());
  std::vector<ValueId> changed;
  const auto reach = [&](ValueId value, int array) {
    if (arrays[value] == array || arrays[value] == kNoArray) return;
    arrays[value] = arrays[value] == kUnreached ? array : kNoArray;
    changed.push_back(value);
  };
  // The values that control flow carries are the last of each list.
  const auto carry = [&](const std::vector<ValueId>& from, const std::vector<ValueId>& to) {
    for (size_t i = 1; i <= std::min(from.size(), to.size()); ++i)
      if (in_lds(from[from.size() - i]))
        derived[from[from.size() - i]].push_back(to[to.size() - i]);
  };

  for (size_t i = 0; i < bases.size(); ++i) reach(bases[i], static_cast<int>(i));
  bool takes_address = false;
  walk(kernel.body, [&](const Op& op) {
    if (op.code == Opcode::Advance || op.code == Opcode::Select) {
      for (const ValueId operand : op.operands)
        if (in_lds(operand)) derived[operand].push_back(op.results[0]);
    } else if (op.code == Opcode::Address) {
      takes_address = takes_address || in_lds(op.operands[0]);
    } else if (!op.regions.empty()) {
      carry(op.operands, op.results);
      for (const Region& region : op.regions) {
        carry(region.ops.back().operands, op.results);
        carry(op.results, region.arguments);
      }
    } else if (!op.results.empty() && in_lds(op.results[0]) &&
               arrays[op.results[0]] == kUnreached) {
      reach(op.results[0], kNoArray);
    }
  });
  // With addresses as numbers, a kernel can step from one array to another on purpose.
  if (takes_address) return;

  while (!changed.empty()) {
    const ValueId value = changed.back();
    changed.pop_back();
    for (const ValueId next : derived[value]) reach(next, arrays[value]);
  }
  walk(kernel.body, [&](Op& op) {
    if (is_control_flow(op.code) || info(op.code).effect < Effect::Read) return;
    const auto pointer = std::ranges::find_if(op.operands, in_lds);
    if (pointer != op.operands.end()) op.array = arrays[*pointer];
  });
}

}  // namespace rocke::ir
