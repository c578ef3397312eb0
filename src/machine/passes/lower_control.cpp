#include "machine/passes.h"

namespace rocke::machine {

void append_loop_step(Kernel& kernel, const Instruction& loop, Operand next, Operand index) {
  const auto& [_, lower, upper, step, e, f] = loop.slots;
  if (step == Operand::integer(1) ||
      (upper.is_integer() && step.is_integer() && upper.value + step.value <= INT32_MAX)) {
    kernel.append(loop.line, "s_add_i32", {next, index, step});
    kernel.append(loop.line, "s_cmp_lt_i32", {next, upper});
    return;
  }
  // The sum could wrap, so this compares the step with the distance that was left.
  const Operand left = kernel.add_register(File::Sgpr);
  kernel.append(loop.line, "s_sub_i32", {left, upper, index});
  kernel.append(loop.line, "s_add_i32", {next, index, step});
  kernel.append(loop.line, "s_cmp_gt_u32", {left, step});
}

void lower_control(Kernel& kernel) {
  using Kind = Instruction::Kind;
  struct Open {
    Instruction start;
    Operand skip;   // the label after the part that is open
    Operand top;    // of a loop
    Operand saved;  // EXEC
  };
  std::vector<Open> open;
  for (Instruction& instruction : std::exchange(kernel.code, {})) {
    const uint32_t line = instruction.line;
    const auto place = [&](Operand label) {
      kernel.append(line, Instruction::pseudo(Kind::Label, {label}));
    };
    instruction.stage = 0;
    const Operand first = instruction.slots[0];
    if (instruction.opens()) open.push_back({instruction, kernel.add_label()});
    switch (instruction.kind) {
      case Kind::For:
        kernel.append(line, "s_mov_b32", {first, instruction.slots[1]});
        kernel.append(line, "s_cmp_lt_i32", {first, instruction.slots[2]});
        kernel.append(line, "s_cbranch_scc0", {open.back().skip});
        place(open.back().top = kernel.add_label());
        break;
      case Kind::If: kernel.append(line, "s_cbranch_scc0", {open.back().skip}); break;
      case Kind::IfLanes: {
        Open& part = open.back();
        part.saved = kernel.add_register(File::Sgpr, kernel.mask_length());
        kernel.append(line, kernel.for_masks("s_and_saveexec"), {part.saved, first});
        kernel.append(line, "s_cbranch_execz", {part.skip});
        break;
      }
      case Kind::Else: {
        Open& part = open.back();
        const Operand otherwise = std::exchange(part.skip, kernel.add_label());
        if (!part.saved) kernel.append(line, "s_branch", {part.skip});
        place(otherwise);
        if (!part.saved) break;
        kernel.append(line, kernel.for_masks("s_andn2"),
                      {kernel.exec(), part.saved, kernel.exec()});
        kernel.append(line, "s_cbranch_execz", {part.skip});
        break;
      }
      case Kind::End: {
        const Open& part = open.back();
        if (part.top) {
          append_loop_step(kernel, part.start, part.start.slots[0], part.start.slots[0]);
          kernel.append(line, "s_cbranch_scc1", {part.top});
        }
        place(part.skip);
        if (part.saved) kernel.append(line, kernel.for_masks("s_mov"), {kernel.exec(), part.saved});
        open.pop_back();
        break;
      }
      default: kernel.code.push_back(instruction);
    }
  }
}

}  // namespace rocke::machine
