// The emulator binds an instruction by its text. LLVM's disassembler passes over modifier bits that
// it has no syntax for on an instruction, so the text must account for each one that is set.
#include <algorithm>

#include "emulator/isa/binder.h"

namespace rocke::emu {
namespace {

// How many of each an instruction has. Sign extension counts as neg, whose bit it has in VOP3.
struct ModifierCounts {
  int neg = 0, abs = 0, op_sel = 0, clamp = 0, omod = 0;
};

ModifierCounts count_in_text(const isa::Instruction& instruction) {
  ModifierCounts counts{
      .op_sel = std::popcount(static_cast<uint32_t>(instruction.value("byte_sel"))),
      .clamp = instruction.has("clamp"),
      .omod = instruction.has("mul") || instruction.has("div")};
  for (size_t i = 0; i < 4; ++i) counts.op_sel += instruction.value("op_sel", 0, i) != 0;
  if (instruction.mnemonic.find("_swap_") != std::string::npos)
    counts.op_sel += instruction.has("fi") + instruction.has("bound_ctrl");
  int halves = 0;
  for (const isa::Operand& operand : instruction.operands) {
    counts.neg += operand.neg + operand.sext;
    counts.abs += operand.abs;
    halves += operand.half == isa::RegisterHalf::High;
  }
  counts.op_sel = std::max(counts.op_sel, halves);
  return counts;
}

ModifierCounts count_in_encoding(const isa::Instruction& instruction, const Arch& arch) {
  const uint32_t low = instruction.words[0], high = instruction.words[1];
  const auto mentions = [&](std::string_view part) {
    return instruction.mnemonic.find(part) != std::string::npos;
  };
  const bool vop3 =
      arch.has(Trait::Wave32) ? low >> 26 == 0x35 : low >> 26 == 0x34 && low >> 23 != 0x1a7;
  if (vop3) {
    ModifierCounts counts{.neg = std::popcount(high >> 29),
                          .abs = std::popcount(low >> 8 & 7),
                          .op_sel = std::popcount(low >> 11 & 15),
                          .clamp = (low >> 15 & 1) != 0,
                          .omod = (high >> 27 & 3) != 0};
    // A carry's register and a truth table take the place of some.
    if (std::ranges::any_of(std::array{"_co_", "_div_scale_", "_mad_u64_", "_mad_i64_"}, mentions))
      counts.abs = counts.op_sel = 0;
    if (mentions("_bitop3_")) counts.neg = counts.abs = counts.omod = 0;
    return counts;
  }
  if (mentions("_sdwa")) {
    const bool compares = mentions("v_cmp");  // and so names its result where others have these
    return {.neg = std::popcount(high & 0x1818'0000),
            .abs = std::popcount(high & 0x2020'0000),
            .clamp = !compares && (high >> 13 & 1) != 0,
            .omod = !compares && (high >> 14 & 3) != 0};
  }
  if (low >> 31 == 0 && instruction.has("row_mask"))
    return {.neg = std::popcount(high & 0x50'0000), .abs = std::popcount(high & 0xa0'0000)};
  return {};
}

}  // namespace

void require_modifiers_in_text(const isa::Instruction& instruction, const Arch& arch) {
  static constexpr std::pair<std::string_view, int ModifierCounts::*> kFields[] = {
      {"neg", &ModifierCounts::neg},
      {"abs", &ModifierCounts::abs},
      {"op_sel", &ModifierCounts::op_sel},
      {"clamp", &ModifierCounts::clamp},
      {"omod", &ModifierCounts::omod}};
  if (instruction.size < 8) return;
  const ModifierCounts encoded = count_in_encoding(instruction, arch);
  const ModifierCounts shown = count_in_text(instruction);
  for (const auto& [name, field] : kFields)
    if (encoded.*field > shown.*field)
      unsupported(format("its encoding has a bit of {} that the text does not show", name));
}

}  // namespace rocke::emu
