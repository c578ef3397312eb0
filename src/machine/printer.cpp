#include "machine/text.h"
#include "support/text.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

// What has no name goes by its number, which no author's name can be.
std::string named(const std::string& name, int id) {
  return name.empty() ? std::to_string(id) : name;
}

std::string in_buffer(const LdsBuffer& buffer, int64_t offset) {
  return offset == 0 ? "@" + buffer.name : format("@{}{:+}", buffer.name, offset);
}

std::string print_header(const Kernel& kernel) {
  std::string text = format("kernel {}\nblock_size {}\n", kernel.name, kernel.block_size);
  if (kernel.vgpr_budget > 0) text += format("vgpr_budget {}\n", kernel.vgpr_budget);
  if (kernel.sgpr_budget > 0) text += format("sgpr_budget {}\n", kernel.sgpr_budget);
  if (kernel.scratch_bytes > 0) text += format("scratch_bytes {}\n", kernel.scratch_bytes);
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    const Parameter& parameter = kernel.parameters[i];
    text += format("param {} {}\n",
                   is_identifier(parameter.name) ? parameter.name : format("_parameter{}", i),
                   parameter.pointer ? "pointer" : std::to_string(parameter.bytes));
  }
  if (kernel.hidden_arguments) text += "hidden_arguments\n";
  for (const LdsBuffer& buffer : kernel.buffers)
    text += format("lds @{} {} align {}{}\n", buffer.name, buffer.bytes, buffer.alignment,
                   buffer.address < 0 ? "" : format(" at {}", buffer.address));
  std::vector<bool> used(kernel.registers.size());
  for (const Instruction& instruction : kernel.code)
    for (const Operand& operand : instruction.operands())
      if (operand.kind == Operand::Kind::Virtual) used[operand.id] = true;
  for (int id = 0; id < std::ssize(used); ++id) {
    const Register& reg = kernel.registers[id];
    if (!used[id]) continue;
    text += format("{} %{}", kFileNames[static_cast<size_t>(reg.file)], named(reg.name, id));
    if (reg.count > 1) text += format("[{}]", reg.count);
    if (reg.pin >= 0) text += " = " + to_string(Operand::physical(reg.file, reg.pin, reg.count));
    text += '\n';
  }
  return text;
}

}  // namespace

std::string print(const Kernel& kernel, const Operand& operand) {
  std::string name;
  if (operand.kind == Operand::Kind::Label)
    name = "." + named(kernel.labels[operand.id], operand.id);
  if (operand.kind == Operand::Kind::Buffer)
    name = in_buffer(kernel.buffers[operand.id], operand.value);
  if (operand.kind == Operand::Kind::Virtual) {
    const Register& reg = kernel.registers[operand.id];
    name = "%" + named(reg.name, operand.id);
    if (operand.count != reg.count || operand.value != 0)
      name += operand.count == 1
                  ? format("[{}]", operand.value)
                  : format("[{}:{}]", operand.value, operand.value + operand.count - 1);
  }
  return to_string(operand, name);
}

std::string print(const Kernel& kernel, const Instruction& instruction) {
  if (instruction.kind == Kind::Label) return print(kernel, instruction.slots[0]) + ":";
  const Form* form = instruction.form;
  const std::string operands = join(instruction.operands(), ", ", [&](const Operand& operand) {
    return instruction.kind == Kind::Interleave
               ? format("{}:{}", kUnitNames[operand.id], operand.value)
               : print(kernel, operand);
  });
  const LdsBuffer* buffer = instruction.buffer < 0 ? nullptr : &kernel.buffers[instruction.buffer];
  const std::string offset = instruction.offset_in_buffer ? in_buffer(*buffer, instruction.offset)
                                                          : mc::spell_offset(instruction.offset);
  std::string text = form ? mc::spell(form->name, operands, form->modifiers, offset)
                          : mc::spell(kKeywords[static_cast<size_t>(instruction.kind)], operands);
  if (buffer != nullptr && !instruction.offset_in_buffer) text += " in:@" + buffer->name;
  if (instruction.kind >= Kind::For && instruction.kind <= Kind::Else) return text + " {";
  if (instruction.stage > 0 && instruction.kind != Kind::End)
    text += format(" stage:{}", instruction.stage);
  if (instruction.paired) text += "  ; issued with the next";
  return text;
}

std::string print(const Kernel& kernel) {
  std::string text = print_header(kernel) + '\n';
  size_t depth = 1;
  for (const Instruction& instruction : kernel.code) {
    if (instruction.kind >= Kind::Else) --depth;
    text.append(instruction.kind == Kind::Label ? 0 : 2 * depth, ' ');
    text.append(print(kernel, instruction)) += '\n';
    if (instruction.kind >= Kind::For && instruction.kind <= Kind::Else) ++depth;
  }
  return text;
}

}  // namespace rocke::machine
