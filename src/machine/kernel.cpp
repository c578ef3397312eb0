#include "machine/kernel.h"

#include <algorithm>

#include "machine/text.h"
#include "support/numbers.h"
#include "toolchain/decoder.h"

namespace rocke::machine {
namespace {

bool is_named(const Operand& operand) {
  return operand.kind == Operand::Kind::Physical && operand.file == File::Sgpr &&
         operand.value >= mc::kNamedSgprs;
}

int waves_of_block(const Kernel& kernel) {
  return ceil_div(kernel.block_size, kernel.target->wave_size);
}

}  // namespace

Instruction Instruction::pseudo(Kind kind, std::initializer_list<Operand> operands) {
  Instruction instruction{.kind = kind, .size = static_cast<uint8_t>(operands.size())};
  std::ranges::copy(operands, instruction.slots.begin());
  return instruction;
}

unsigned Instruction::pseudo_roles(bool written) const {
  unsigned roles = 0;
  for (size_t i = 0; i < size; ++i)
    if (slots[i].is_register() && !is_named(slots[i]) &&
        written == (i == 0 && kind != Kind::IfLanes))
      roles |= 1U << i;
  return roles;
}

unsigned Instruction::pseudo_named(bool written) const {
  if (kind != Kind::Copy) return 0;
  unsigned named = !written && !slots[0].in(File::Sgpr) ? mc::kExec : 0;
  if (const Operand& operand = slots[written ? 0 : 1]; is_named(operand))
    named |= operand.value >= isa::kExec  ? mc::kExec
             : operand.value == isa::kM0  ? mc::kM0
             : operand.value < isa::kTtmp ? mc::kVcc
                                          : 0;
  return named;
}

Operand Kernel::add_register(File file, int count, std::string label) {
  registers.push_back({std::move(label), file, count});
  return whole(static_cast<int>(registers.size() - 1));
}

Operand Kernel::whole(int id) const {
  const Register& reg = registers[id];
  return {Operand::Kind::Virtual, reg.file, 0, static_cast<uint8_t>(reg.count), id};
}

Operand Kernel::add_label(std::string label) {
  labels.push_back(std::move(label));
  return {.kind = Operand::Kind::Label, .id = static_cast<int32_t>(labels.size() - 1)};
}

void Kernel::drop_unused_registers() {
  std::vector<Register> used;
  std::vector<int32_t> ids(registers.size(), -1);
  for (Instruction& instruction : code) {
    for (Operand& operand : instruction.operands()) {
      if (operand.kind != Operand::Kind::Virtual) continue;
      if (ids[operand.id] < 0) {
        ids[operand.id] = static_cast<int32_t>(used.size());
        Register& reg = used.emplace_back(std::move(registers[operand.id]));
        if (std::isdigit(static_cast<unsigned char>(reg.name[0])) != 0) reg.name.clear();
      }
      operand.id = ids[operand.id];
    }
  }
  registers = std::move(used);
}

Instruction Kernel::make(std::string_view mnemonic, std::span<const Operand> operands,
                         std::string_view modifiers, int64_t offset) const {
  if (operands.size() > mc::kMaxOperands)
    refuse(0, "an instruction has at most {} operands, not {}.", mc::kMaxOperands, operands.size());
  if (offset < INT32_MIN || offset > INT32_MAX)
    refuse(0, "no instruction has an offset of {}.", offset);
  std::string why;
  Instruction instruction{.size = static_cast<uint8_t>(operands.size()),
                          .offset = static_cast<int32_t>(offset)};
  std::ranges::copy(operands, instruction.slots.begin());
  const mc::InstructionTable& table = mc::InstructionTable::of(*target);
  instruction.form = table.find({mnemonic, operands, modifiers, offset});
  if (instruction.form != nullptr) return instruction;
  table.find({mnemonic, operands, modifiers, offset}, &why);
  if (why.ends_with('.')) why.pop_back();
  const Form shown{.name = std::string(mnemonic), .modifiers = std::string(modifiers)};
  instruction.form = &shown;
  refuse(0, "{} does not take `{}`: {}.", target->name, print(*this, instruction).substr(0, 200),
         why);
}

std::string Kernel::for_masks(std::string_view stem) const {
  return std::string(stem) + (mask_length() == 2 ? "_b64" : "_b32");
}

Operand Kernel::exec() const { return Operand::physical(File::Sgpr, isa::kExec, mask_length()); }
Operand Kernel::vcc() const { return Operand::physical(File::Sgpr, isa::kVcc, mask_length()); }

int Kernel::registers_for(int waves) const {
  const int granule = target->register_granule;
  return std::min(target->max_registers, target->registers / waves / granule * granule);
}

int Kernel::vector_budget() const {
  const int most = registers_for(ceil_div(waves_of_block(*this), target->simds));
  return vgpr_budget > 0 ? std::min(vgpr_budget, most) : most;
}

int Kernel::budget(File file) const {
  if (file == File::Agpr && !target->has(Feature::Agprs)) return 0;
  if (file != File::Sgpr) return std::min(256, vector_budget());
  const int most = rules().sgprs;
  return sgpr_budget > 0 ? std::min(sgpr_budget, most) : most;
}

int Kernel::workgroups_with(int used) const {
  return target->resident_workgroups(block_size, lds_bytes(), used);
}

int Kernel::vector_allowance(int used) const {
  const int waves = ceil_div(workgroups_with(used) * waves_of_block(*this), target->simds);
  return std::min(vector_budget(), registers_for(std::max(waves, 1)));
}

int Kernel::alignment(File file, int count) const {
  if (file == File::Sgpr) return count > 2 ? 4 : count;
  return rules().aligned_vgpr_pairs && count > 1 ? 2 : 1;
}

int Kernel::lds_bytes() const {
  int end = 0;
  for (const LdsBuffer& buffer : buffers)
    end = std::max(end, std::max(buffer.address, 0) + buffer.bytes);
  return end;
}

int Kernel::hidden_offset() const {
  return parameters.empty() ? 0 : round_up(parameters.back().offset + parameters.back().bytes, 8);
}

}  // namespace rocke::machine
