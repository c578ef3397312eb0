// Where a wave may go in a program, as far as its code alone says.
#pragma once

#include <functional>
#include <vector>

#include "emulator/program.h"

namespace rocke::emu {

inline bool is_return(const Op& op) { return op.instruction.mnemonic == "s_setpc_b64"; }

inline bool falls_through(const Op& op) {
  const std::string& name = op.instruction.mnemonic;
  return op.kind != InstructionClass::End && !name.empty() && name != "s_trap" &&
         name != "s_code_end" && name != "s_branch" && !is_return(op);
}

// Where a wave may go after an instruction, other than by a jump to a computed address.
template <class Visit>
void for_each_successor(const Program& program, const Op& op, Visit visit) {
  if (falls_through(op)) visit(op.index + 1);
  if (const auto target = op.target ? program.index_of(*op.target) : std::nullopt) visit(*target);
}

// The instructions that a wave may reach from `starts`, without passing one that `stops` it. A jump
// to a computed address may reach any.
std::vector<bool> reachable(const Program& program, std::vector<uint32_t> starts,
                            const std::function<bool(const Op&)>& stops);

}  // namespace rocke::emu
