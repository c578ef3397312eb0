// Instructions whose registers are chosen when they run: the relative moves, and on CDNA every
// vector ALU instruction between s_set_gpr_idx_on and s_set_gpr_idx_off.
//
// Such an instruction is rewritten to name the registers that M0 selects, and bound again. So no
// other instruction or check has to know of indexing.
#include <algorithm>

#include "emulator/isa/binder.h"

namespace rocke::emu {
namespace {

using isa::OperandKind;

// Bits of M0[15:12], as s_set_gpr_idx_on gives them. Those of the other sources follow the first.
constexpr uint32_t kIndexSource0 = 1, kIndexResult = 8;

struct RelativeMove {
  std::string_view plain;
  uint32_t indexed;
};

const RelativeMove* find_relative_move(const isa::Instruction& instruction) {
  static const Table<RelativeMove> kMoves = {
      {"s_movrels_b32", {"s_mov_b32", kIndexSource0}},
      {"s_movrels_b64", {"s_mov_b64", kIndexSource0}},
      {"s_movreld_b32", {"s_mov_b32", kIndexResult}},
      {"s_movreld_b64", {"s_mov_b64", kIndexResult}},
      {"v_movrels_b32_e32 v_movrels_b32_e64", {"v_mov_b32", kIndexSource0}},
      {"v_movreld_b32_e32 v_movreld_b32_e64", {"v_mov_b32", kIndexResult}},
      {"v_movrelsd_b32_e32 v_movrelsd_b32_e64", {"v_mov_b32", kIndexSource0 | kIndexResult}},
  };
  return kMoves.find(instruction.mnemonic);
}

void advance_scalar(isa::Operand& operand, uint64_t index) {
  if (operand.kind != OperandKind::Sgpr) wrong_operands();
  if (operand.index + index + operand.count > isa::kVcc)
    throw Finding{FaultKind::OutOfBounds, "indexes past the last scalar register"};
  operand.index = static_cast<uint16_t>(operand.index + index);
}

void advance_vector(isa::Operand& operand, uint64_t index, const Descriptor& descriptor) {
  if (operand.kind != OperandKind::Vgpr && operand.kind != OperandKind::Agpr) return;
  const int base = operand.kind == OperandKind::Agpr ? descriptor.first_agpr : 0;
  if (base + operand.index + index + operand.count > static_cast<uint64_t>(descriptor.vgprs))
    throw Finding{FaultKind::OutOfBounds, "indexes past the kernel's last vector register"};
  operand.index = static_cast<uint16_t>(operand.index + index);
}

// A carry is written between the result and the sources.
size_t first_source(const Op& op) {
  const auto named = std::ranges::count(op.writes, Role::Plain, &RegisterRange::role);
  return named == 2 && !op.writes[1].vector() ? 2 : 1;
}

}  // namespace

bool bind_relative_move(Binder& b) {
  const RelativeMove* move = find_relative_move(b.instruction);
  if (!move) return false;
  isa::Instruction plain = b.instruction;
  plain.mnemonic = move->plain;
  bind_instruction(b.program, b.op, plain);
  b.ignore_operands();  // the plain move has taken them
  b.reads(isa::kM0);
  b.op.relative = true;
  return true;
}

uint32_t index_bits(const Op& op, const Wave& wave, const Arch& arch) {
  if (!find_relative_move(op.instruction)) return wave.mode & kModeIndexing ? 0xf0ff : 0;
  return op.kind != InstructionClass::Scalar && arch.has(Trait::ByteRegisterIndex) ? 0xff : ~0U;
}

isa::Instruction with_index(const Op& op, uint32_t m0, const Descriptor& descriptor) {
  isa::Instruction instruction = op.instruction;
  const RelativeMove* move = find_relative_move(instruction);
  if (move) instruction.mnemonic = move->plain;
  const uint32_t indexed = move ? move->indexed : m0 >> 12, index = move ? m0 : m0 & 0xff;
  const size_t first = first_source(op);
  for (size_t i = 0; i < instruction.operands.size(); ++i) {
    isa::Operand& operand = instruction.operands[i];
    const uint32_t bit = i == 0                        ? kIndexResult
                         : i >= first && i < first + 3 ? 1U << (i - first)
                                                       : 0;
    if ((indexed & bit) == 0) continue;
    // AMD's kernels index the AGPRs of moves. AMD's emulator does not index those of products.
    if (op.kind == InstructionClass::Matrix && operand.kind == OperandKind::Agpr && index != 0)
      unsupported("it is not known whether s_set_gpr_idx_on indexes a matrix instruction's AGPRs");
    if (op.kind == InstructionClass::Scalar) {
      advance_scalar(operand, index);
    } else {
      advance_vector(operand, index, descriptor);
    }
  }
  return instruction;
}

}  // namespace rocke::emu
