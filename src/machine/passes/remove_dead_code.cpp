#include "machine/flow.h"
#include "machine/passes.h"

namespace rocke::machine {
namespace {

// Loads from global memory stay, since the author's own waits may count them.
bool is_dead(const Instruction& instruction, const Cells& cells, const Bits& live) {
  const Form* form = instruction.form;
  const bool pure = form == nullptr ? instruction.kind == Instruction::Kind::Copy ||
                                          instruction.kind == Instruction::Kind::Undefined
                                    : form->unit <= Unit::Lds && !form->stores;
  if (!pure || (instruction.writes() | instruction.named_writes()) == 0) return false;
  bool needed = false;
  cells.each_written(instruction, [&](size_t cell) {
    needed = needed || live[cell] || (cell >= Cells::kNamed && cell < Cells::kScc);
  });
  return !needed;
}

// Scalar logic leaves in SCC whether its result is nonzero.
bool repeats_the_test(const Instruction& logic, const Instruction& next) {
  return (logic.is("s_and") || logic.is("s_or") || logic.is("s_xor")) &&
         !logic.form->mentions("exec") && next.is("s_cmp_lg_u") &&
         next.slots[0] == logic.slots[0] && next.slots[1] == Operand::integer(0);
}

}  // namespace

void remove_dead_code(Kernel& kernel) {
  const Liveness liveness(kernel, is_dead);
  Code& code = kernel.code;
  size_t kept = code.size();
  for (size_t at = liveness.blocks.size(); at-- > 0;) {
    Bits live = liveness.out[at];
    for (size_t i = liveness.blocks[at].end; i-- > liveness.blocks[at].begin;) {
      if (is_dead(code[i], liveness.cells, live)) continue;
      liveness.cells.step_back(code[i], live);
      if (kept == code.size() || !repeats_the_test(code[i], code[kept])) --kept;
      code[kept] = code[i];
    }
  }
  code.erase(code.begin(), code.begin() + static_cast<ptrdiff_t>(kept));
}

}  // namespace rocke::machine
