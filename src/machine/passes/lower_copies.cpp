#include "machine/passes.h"
#include "machine/text.h"

namespace rocke::machine {
namespace {

void lower_copy(Kernel& kernel, const Instruction& copy) {
  const Operand to = copy.slots[0], from = copy.slots[1];
  if (to == from) return;
  if (to.file == File::Agpr && !from.is_register() && !is_small_integer(from))
    refuse(copy.line, "an AGPR takes only a constant from -16 to 64. Copy {} to a VGPR first.",
           from.value);
  // Where the ranges overlap, each register is read before it is written.
  const bool downwards = from.in(to.file) && from.value < to.value;
  const bool pairs =
      to.count % 2 == 0 && to.value % 2 == 0 &&
      (from.is_register() ? from.file != File::Agpr && from.value % 2 == 0 : from.value == 0) &&
      (to.file == File::Sgpr || (to.file == File::Vgpr && kernel.rules().aligned_vgpr_pairs));
  const int step = pairs ? 2 : 1;
  const std::string_view mnemonic =
      to.file == File::Sgpr   ? (pairs ? "s_mov_b64" : "s_mov_b32")
      : to.file == File::Agpr ? (from.in(File::Agpr) ? "v_accvgpr_mov_b32" : "v_accvgpr_write_b32")
      : from.in(File::Agpr)   ? "v_accvgpr_read_b32"
                              : (pairs ? "v_mov_b64" : "v_mov_b32");
  for (int done = 0; done < to.count; done += step) {
    const int at = downwards ? to.count - step - done : done;
    kernel.append(copy.line, mnemonic,
                  {to.part(at, step), from.is_register() ? from.part(at, step) : from});
  }
}

}  // namespace

void lower_copies(Kernel& kernel) {
  using Kind = Instruction::Kind;
  Code code = std::exchange(kernel.code, {});
  kernel.code.reserve(code.size());
  for (Instruction& instruction : code) {
    for (Operand& operand : instruction.operands()) {
      if (operand.kind != Operand::Kind::Virtual) continue;
      const int pin = kernel.registers[operand.id].pin;
      if (pin < 0)
        refuse(instruction.line,
               "{} has no physical register{}. Pin it, or run the `allocate` pass.",
               print(kernel, operand),
               kernel.registers[operand.id].name.empty() ? " (a loop or condition needs it)" : "");
      operand = {Operand::Kind::Physical, operand.file, operand.flags, operand.count, 0,
                 pin + operand.value};
    }
    if (instruction.kind == Kind::Copy)
      lower_copy(kernel, instruction);
    else if (instruction.kind <= Kind::Label || instruction.kind == Kind::Drain)
      kernel.code.push_back(instruction);
  }
  kernel.registers.clear();
}

}  // namespace rocke::machine
