#include "machine/passes/timing.h"

#include <algorithm>

namespace rocke::machine {
namespace {

// The dwords that each lane moves.
int data_length(const Instruction& instruction) {
  if (instruction.form->to_lds) return instruction.form->mentions("dwordx") ? 4 : 1;
  int length = 1;
  for (const Operand& operand : instruction.operands())
    if (operand.is_register() && operand.file != File::Sgpr)
      length = std::max<int>(length, operand.count);
  return length;
}

}  // namespace

Unit unit_of(const Instruction& instruction) {
  if (instruction.form != nullptr) return instruction.form->unit;
  if (instruction.kind == Instruction::Kind::Drain) return Unit::Control;
  const bool vector =
      instruction.kind == Instruction::Kind::Copy && !instruction.slots[0].in(File::Sgpr);
  return vector ? Unit::Vector : Unit::Scalar;
}

Timing timing_of(const Kernel& kernel, const Instruction& instruction) {
  if (instruction.kind == Instruction::Kind::Undefined) return {};
  const CodeRules::Latencies& takes = kernel.rules().latencies;
  const int slot = slot_cycles(kernel);
  const int issue =
      slot * (instruction.kind == Instruction::Kind::Copy ? instruction.slots[0].count : 1);
  switch (unit_of(instruction)) {
    case Unit::Scalar: return {issue, 0, 0, issue + takes.scalar};
    case Unit::ScalarMemory: return {slot, 0, 0, 48};
    case Unit::Vector: {
      const bool mask = instruction.slots[0].in(File::Sgpr) || (instruction.writes() & 2) != 0;
      return {issue, 0, issue, issue + takes.vector + (mask ? takes.lane_mask : 0)};
    }
    case Unit::Transcendental: return {slot, 0, 4 * slot, takes.transcendental};
    case Unit::Matrix: {
      if (kernel.target->has(Feature::Mfma))
        return {slot, slot * instruction.form->passes, 8, slot * (instruction.form->passes + 4)};
      const int cycles =
          kernel.target->has(Feature::WmmaRepeated) ? 32 : instruction.slots[1].count * 4;
      return {slot, cycles, cycles, cycles + 4};
    }
    case Unit::Lds: {
      // Each dword of a wave takes the banks one or two cycles, and they serve all the SIMDs.
      const int length = data_length(instruction);
      const int each = takes.lds_word;
      if (!instruction.form->stores)
        return {slot, each * length, 0, takes.lds_load + 2 * each * length};
      return {slot + each * length / 2, takes.lds_store_word * (length + 1), 0, takes.lds_store};
    }
    case Unit::Memory:
      return {slot, (data_length(instruction) > 1 ? 4 : 1) * takes.memory_word, 0, takes.memory};
    default: return {slot};
  }
}

}  // namespace rocke::machine
