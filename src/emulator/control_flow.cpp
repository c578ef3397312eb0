#include "emulator/control_flow.h"

namespace rocke::emu {

std::vector<bool> reachable(const Program& program, std::vector<uint32_t> starts,
                            const std::function<bool(const Op&)>& stops) {
  std::vector<bool> reached(program.ops.size());
  while (!starts.empty()) {
    const Op& op = program.ops[starts.back()];
    starts.pop_back();
    if (reached[op.index]) continue;
    reached[op.index] = true;
    if (stops(op)) continue;
    if (op.kind == InstructionClass::Branch && !op.target) {
      reached.assign(reached.size(), true);
      break;
    }
    for_each_successor(program, op, [&](uint32_t next) { starts.push_back(next); });
  }
  return reached;
}

}  // namespace rocke::emu
