#include "emulator/sanitizer/memory_model.h"

#include <algorithm>
#include <bitset>

#include "emulator/control_flow.h"

namespace rocke::emu {
namespace {

bool any_contains(const std::vector<RegisterRange>& ranges, int reg) {
  return std::ranges::any_of(ranges, [&](RegisterRange range) { return range.contains(reg); });
}

// Whether the value that `load` gives to a scalar register may be read.
bool is_used(const Program& program, const Op& load, int reg) {
  std::vector<bool> seen(program.ops.size());
  for (std::vector<uint32_t> work = {load.index + 1}; !work.empty();) {
    const Op& op = program.ops[work.back()];
    work.pop_back();
    if (seen[op.index]) continue;
    seen[op.index] = true;
    if (any_contains(op.reads, reg) || (op.kind == InstructionClass::Branch && !op.target) ||
        (op.kind == InstructionClass::Scalar && op.relative))
      return true;
    if (!any_contains(op.writes, reg))
      for_each_successor(program, op, [&](uint32_t next) { work.push_back(next); });
  }
  return false;
}

// Follows values backwards. Code that is not optimised keeps them on the stack and passes them to
// functions, so the whole stack counts as one more register, and a call may go to any function.
class GuessSearch {
 public:
  explicit GuessSearch(const Program& program)
      : program_(program), predecessors_(program.ops.size() + 2), seen_(predecessors_.size()) {
    const auto calls = static_cast<uint32_t>(program.ops.size()), returns = calls + 1;
    for (const Op& op : program.ops) {
      for_each_successor(program, op,
                         [&](uint32_t next) { predecessors_[next].push_back(op.index); });
      if (is_return(op)) predecessors_[returns].push_back(op.index);
      if (op.instruction.mnemonic != "s_swappc_b64") continue;
      predecessors_[calls].push_back(op.index);
      predecessors_[op.index + 1].push_back(returns);
    }
    for (const Op& op : program.ops)
      if (predecessors_[op.index].empty()) predecessors_[op.index].push_back(calls);
  }

  // Adds the loads that may give `reg` the value that it has before an instruction.
  void follow(uint32_t index, int reg, std::vector<uint32_t>& loads) {
    for (need(index, reg); !work_.empty();) {
      const auto [after, needed] = work_.back();
      work_.pop_back();
      for (const uint32_t before : predecessors_[after]) {
        if (before < program_.ops.size()) {
          step_back(program_.ops[before], needed, loads);
        } else {
          need(before, needed);
        }
      }
    }
  }

 private:
  static constexpr int kStack = kRegisterCount;

  void need(uint32_t index, int reg) {
    if (seen_[index][reg]) return;
    seen_[index][reg] = true;
    work_.emplace_back(index, reg);
  }

  void need_all(uint32_t index, RegisterRange range) {
    for (int reg = range.first; reg < range.end(); ++reg) need(index, reg);
  }

  void step_back(const Op& op, int reg, std::vector<uint32_t>& loads) {
    if (reg == kStack && op.memory == MemoryEffect::Store && program_.may_use_stack(op))
      need_all(op.index, op.reads.back());
    if (!any_contains(op.writes, reg)) return need(op.index, reg);
    if (op.pure)
      for (const RegisterRange& range : op.reads) need_all(op.index, range);
    if (op.memory != MemoryEffect::Load) return;
    if (op.coherence.reads) loads.push_back(op.index);
    if (program_.may_use_stack(op)) need(op.index, kStack);
  }

  const Program& program_;
  // Two more entries stand for every call and every return.
  std::vector<std::vector<uint32_t>> predecessors_;
  std::vector<std::bitset<kStack + 1>> seen_;
  std::vector<std::pair<uint32_t, int>> work_;
};

}  // namespace

uint8_t used_bytes(const Program& program, const Op& op) {
  uint8_t bytes = op.bytes;
  if (op.kind != InstructionClass::ScalarMemory || op.memory != MemoryEffect::Load || bytes < 16)
    return bytes;
  while (bytes > op.bytes / 2 + 4 && !is_used(program, op, op.writes[0].first + bytes / 4 - 1))
    bytes -= 4;
  return bytes;
}

std::vector<uint32_t> loads_of_guesses(const Program& program) {
  std::optional<GuessSearch> search;
  std::vector<uint32_t> loads;
  for (const Op& op : program.ops) {
    if (!op.coherence.updates || !op.mentions("_cmpswap")) continue;
    if (!search) search.emplace(program);
    // Its data is the new value, and then the one to compare with.
    search->follow(op.index, op.reads.back().first + op.bytes / 4, loads);
  }
  std::ranges::sort(loads);
  loads.erase(std::ranges::unique(loads).begin(), loads.end());
  return loads;
}

}  // namespace rocke::emu
