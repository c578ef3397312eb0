#include "toolchain/decoder.h"

#include <llvm/MC/MCContext.h>
#include <llvm/MC/MCDisassembler/MCDisassembler.h>
#include <llvm/MC/MCInst.h>
#include <llvm/MC/MCInstPrinter.h>
#include <llvm/Support/raw_ostream.h>

#include <algorithm>
#include <cstring>

#include "target/instruction_set.h"
#include "toolchain/machine_code.h"

namespace rocke::isa {
namespace {

std::string features(std::string_view arch, int wave_size) {
  const InstructionSet& isa = instruction_set(arch);
  if (!isa.wave32) return "";
  std::string list = wave_size == 64 ? "+wavefrontsize64" : "+wavefrontsize32";
  // Without this, the high half of v1 would print as v129.
  if (isa.true16) list += ",+real-true16";
  return list;
}

// The disassembler crashes if an operand asks for a literal and no bytes are left, so it is always
// shown more than an instruction can take.
constexpr size_t kWindow = 32;
struct WideWindow : llvm::MCAsmInfo {
  WideWindow() { MaxInstLength = kWindow; }
};

// LLVM takes a constant of v_fmaak or its kin, if from 128 to 255, for the code of an operand: it
// gives another number, or crashes. So it is shown a stand-in, which is then replaced.
bool disassemble(const llvm::MCDisassembler& disassembler, const MachineCode& mc,
                 const std::array<uint8_t, kWindow>& bytes, llvm::MCInst& inst, uint64_t& size) {
  llvm::raw_null_ostream complaints;
  const auto run = [&](const auto& shown) {
    inst = {};
    return disassembler.getInstruction(inst, size, shown, 0, complaints) ==
           llvm::MCDisassembler::Success;
  };
  constexpr uint32_t kStandIn = 0x1234;
  for (const size_t at : {4, 8}) {  // a dual-issue instruction has it in its third word
    uint32_t constant = 0;
    std::memcpy(&constant, &bytes[at], sizeof constant);
    if (constant >> 7 != 1) continue;
    auto shown = bytes;
    std::memcpy(&shown[at], &kStandIn, sizeof kStandIn);
    if (!run(shown) || size != at + 4) continue;
    const llvm::StringRef name = mc.instructions->getName(inst.getOpcode());
    if (!name.contains("AK_F") && !name.contains("MK_F")) continue;
    for (llvm::MCOperand& operand : inst)
      if (operand.isImm() && operand.getImm() == kStandIn) operand.setImm(constant);
    return true;
  }
  return run(bytes);
}

}  // namespace

std::vector<Instruction> decode(std::span<const uint8_t> code, uint64_t address,
                                std::string_view arch, int wave_size) {
  const MachineCode mc{std::string(arch), features(arch, wave_size)};
  const WideWindow wide;
  const size_t longest = mc.syntax->getMaxInstLength(mc.subtarget.get());
  llvm::MCContext context(mc.triple, &wide, mc.registers.get(), mc.subtarget.get());
  const std::unique_ptr<llvm::MCDisassembler> disassembler(
      mc.target->createMCDisassembler(*mc.subtarget, context));
  const std::unique_ptr<llvm::MCInstPrinter> printer(
      mc.target->createMCInstPrinter(mc.triple, 0, *mc.syntax, *mc.instructions, *mc.registers));

  std::vector<Instruction> instructions;
  for (size_t at = 0; at + 4 <= code.size();) {
    std::array<uint8_t, kWindow> rest{};
    const size_t available = std::min(code.size() - at, longest);
    std::copy_n(&code[at], available, rest.begin());
    llvm::MCInst inst;
    uint64_t size = 0;
    std::string text;
    llvm::raw_string_ostream text_stream(text);
    const bool known = disassemble(*disassembler, mc, rest, inst, size);
    // The printer trusts its operands, and the disassembler leaves a bad one empty.
    const bool valid = known && size >= 4 && size <= available &&
                       std::all_of(inst.begin(), inst.end(), [](auto& o) { return o.isValid(); });
    if (valid) printer->printInst(&inst, address + at, "", *mc.subtarget, text_stream);

    const bool readable = valid && text.find("/*") == std::string::npos;
    Instruction instruction = readable ? parse_instruction(text) : Instruction{};
    instruction.address = address + at;
    instruction.size = valid ? static_cast<uint32_t>(size) : 4;
    std::memcpy(instruction.words.data(), rest.data(), std::min<size_t>(instruction.size, 8));
    if (!readable) instruction.text = format(".long {:#010x}", instruction.words[0]);
    at += instruction.size;
    instructions.push_back(std::move(instruction));
  }
  return instructions;
}

}  // namespace rocke::isa
