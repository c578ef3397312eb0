#include <algorithm>
#include <cstring>

#include "machine/compile.h"
#include "machine/dual_issue.h"
#include "support/numbers.h"
#include "support/text.h"
#include "toolchain/assembler.h"
#include "toolchain/lds_map.h"

namespace rocke::machine {
namespace {

constexpr int kHiddenBytes = 256;

// gfx1100 must be told to fill 16 SGPRs, of which the workgroup's index is the last three.
constexpr int kPaddedUserSgprs = 13;
bool pads_sgprs(const Kernel& kernel) { return kernel.has_erratum("user-sgpr-init16-bug"); }

// Every kernel finds its arguments in s[0:1], and unless that is in TTMPs its workgroup's index in
// s[2:4].
std::string_view prologue(const Kernel& kernel) {
  return pads_sgprs(kernel) ? "  s_mov_b32 s2, s13\n  s_mov_b32 s3, s14\n  s_mov_b32 s4, s15\n"
                            : "";
}

// With those that the hardware fills.
std::array<int, 3> count_registers(const Kernel& kernel) {
  std::array<int, 3> used = {1, 0, pads_sgprs(kernel) ? kPaddedUserSgprs + 3 : 5};
  for (const Instruction& instruction : kernel.code)
    instruction.each(instruction.reads() | instruction.writes(), [&](const Operand& reg) {
      int& most = used[static_cast<size_t>(reg.file)];
      most = std::max(most, static_cast<int>(reg.value) + reg.count);
    });
  return used;
}

std::string describe_arguments(const Kernel& kernel) {
  std::string text;
  const auto add = [&](int offset, int bytes, std::string_view kind) {
    text += format("\n  - {{.offset: {}, .size: {}, .value_kind: {}}}", offset, bytes, kind);
  };
  for (const Parameter& parameter : kernel.parameters) {
    std::string kind = parameter.pointer ? "global_buffer, .address_space: global" : "by_value";
    if (is_identifier(parameter.name)) kind += ", .name: !str " + parameter.name;
    add(parameter.offset, parameter.bytes, kind);
  }
  for (int axis = 0; kernel.hidden_arguments && axis < 3; ++axis)
    add(kernel.hidden_offset() + 4 * axis, 4, format("hidden_block_count_{}", "xyz"[axis]));
  for (int axis = 0; kernel.hidden_arguments && axis < 3; ++axis)
    add(kernel.hidden_offset() + 12 + 2 * axis, 2, format("hidden_group_size_{}", "xyz"[axis]));
  return text.empty() ? " []" : text;
}

std::string wrap(const Kernel& kernel, std::string_view code) {
  const auto [vgprs, agprs, sgprs] = count_registers(kernel);
  const int total = agprs > 0 ? round_up(vgprs, 4) + agprs : vgprs;
  if (total > kernel.vector_budget())
    refuse(0,
           "kernel {} uses {} vector registers, but may use {} with {} threads in a workgroup. Set "
           "a smaller block_size, or a larger budget.",
           kernel.name, total, kernel.vector_budget(), kernel.block_size);
  const CodeRules& rules = kernel.rules();
  const InstructionSet& set = *kernel.target->isa;
  std::vector<std::string> directives;
  if (kernel.target->has(Feature::Agprs))
    directives.push_back(format(".amdhsa_accum_offset {}", round_up(vgprs, 4)));
  if (set.wave32) directives.emplace_back(".amdhsa_wavefront_size32 1");
  if (set.prefetch_lines > 0)
    directives.push_back(format(".amdhsa_inst_pref_size {0}-max({0}-(.Lend-\"{1}\"+127)/128, 0)",
                                set.prefetch_lines, kernel.name));
  // Instructions are fetched ahead, so the code is padded with ones that do nothing.
  return format(
      R"(.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
.amdhsa_code_object_version 5
.text
.protected "{name}"
.globl "{name}"
.p2align 8
.type "{name}",@function
"{name}":
{prologue}{code}.Lend:
.size "{name}", .Lend-"{name}"
.p2alignl 7, {padding}
.fill {padding_words}, 4, {padding}

.rodata
.p2align 6
.amdhsa_kernel {name}
  .amdhsa_group_segment_fixed_size {lds}
  .amdhsa_private_segment_fixed_size {scratch}
  .amdhsa_enable_private_segment {has_scratch:d}
  .amdhsa_kernarg_size {kernarg}
  .amdhsa_user_sgpr_count {user_sgprs}
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_system_sgpr_workgroup_id_x 1
  .amdhsa_system_sgpr_workgroup_id_y 1
  .amdhsa_system_sgpr_workgroup_id_z 1
  .amdhsa_system_vgpr_workitem_id 2
  .amdhsa_next_free_vgpr {total}
  .amdhsa_next_free_sgpr {sgprs}
  .amdhsa_float_denorm_mode_32 3
  {directives}
.end_amdhsa_kernel

.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.target: amdgcn-amd-amdhsa--{arch}
amdhsa.kernels:
- .name: !str {name}
  .symbol: {name}.kd
  .group_segment_fixed_size: {lds}
  .private_segment_fixed_size: {scratch}
  .kernarg_segment_size: {kernarg}
  .kernarg_segment_align: 16
  .max_flat_workgroup_size: {block}
  .wavefront_size: {wave}{processor_mode}
  .uniform_work_group_size: 1
  .uses_dynamic_stack: false
  .vgpr_count: {total}
  .agpr_count: {agprs}
  .sgpr_count: {all_sgprs}
  .vgpr_spill_count: {vgpr_spills}
  .sgpr_spill_count: {sgpr_spills}
  .args:{arguments}
.end_amdgpu_metadata
)",
      fmt::arg("arch", kernel.target->name), fmt::arg("name", kernel.name), fmt::arg("code", code),
      fmt::arg("padding", format("{:#x}", rules.padding)),
      fmt::arg("padding_words", rules.padding_words), fmt::arg("lds", kernel.lds_bytes()),
      fmt::arg("scratch", kernel.scratch_bytes), fmt::arg("has_scratch", kernel.scratch_bytes > 0),
      fmt::arg("kernarg", kernel.hidden_offset() + (kernel.hidden_arguments ? kHiddenBytes : 0)),
      fmt::arg("total", total), fmt::arg("sgprs", sgprs),
      fmt::arg("directives", join(directives, "\n  ")), fmt::arg("block", kernel.block_size),
      fmt::arg("wave", kernel.target->wave_size), fmt::arg("agprs", agprs),
      fmt::arg("all_sgprs", sgprs + rules.hidden_sgprs),
      fmt::arg("vgpr_spills", kernel.spilled_vgprs), fmt::arg("sgpr_spills", kernel.spilled_sgprs),
      fmt::arg("prologue", prologue(kernel)),
      fmt::arg("user_sgprs", pads_sgprs(kernel) ? kPaddedUserSgprs : 2),
      fmt::arg("processor_mode",
               set.workgroup_processors ? "\n  .workgroup_processor_mode: 1" : ""),
      fmt::arg("arguments", describe_arguments(kernel)));
}

std::string encode(const Kernel& kernel) {
  const mc::InstructionTable& table = mc::InstructionTable::of(*kernel.target);
  std::string bytes;
  std::vector<size_t> addresses(kernel.labels.size());
  std::vector<std::pair<size_t, const Instruction*>> branches;
  for (size_t i = 0; i < kernel.code.size(); ++i) {
    const Instruction& instruction = kernel.code[i];
    if (instruction.paired) {
      encode_pair(kernel, instruction, kernel.code[++i], bytes);
      continue;
    }
    if (instruction.form == nullptr) {
      addresses[instruction.slots[0].id] = bytes.size();
      continue;
    }
    table.encode(*instruction.form, instruction.operands(), instruction.offset, bytes);
    if (instruction.slots[0].kind == Operand::Kind::Label)
      branches.emplace_back(bytes.size(), &instruction);
  }
  // A branch counts dwords from its own end, in its low 16 bits.
  for (const auto& [end, branch] : branches) {
    const auto distance = static_cast<int64_t>(addresses[branch->slots[0].id] - end) / 4;
    const auto field = static_cast<int16_t>(distance);
    if (field != distance)
      refuse(branch->line, "a branch spans {} KiB of code, but reaches 128 at most. Unroll less.",
             std::abs(distance) / 256);
    std::memcpy(&bytes[end - 4], &field, sizeof(field));
  }
  return bytes;
}

// Empty if no access has a bound that is tighter than the kernel's LDS.
std::string lds_map_directive(const Kernel& kernel) {
  LdsMap map{kernel.arrays};
  for (const LdsBuffer& buffer : kernel.buffers)
    map.arrays.push_back({"@" + buffer.name, static_cast<uint32_t>(buffer.address),
                          static_cast<uint32_t>(buffer.bytes)});
  const int all = kernel.lds_bytes();
  bool any = false;
  for (const Instruction& instruction : kernel.code) {
    if (!instruction.touches_lds()) continue;
    // A buffer of no bytes only keeps accesses apart for the passes.
    const int bytes = instruction.buffer < 0 ? 0 : kernel.buffers[instruction.buffer].bytes;
    const int array = bytes > 0 && bytes < all
                          ? static_cast<int>(kernel.arrays.size()) + instruction.buffer
                          : instruction.array;
    map.entries.push_back({array, array});
    any = any || array >= 0;
  }
  return any ? format(".ident \"{}\"\n", to_comment(map)) : "";
}

}  // namespace

std::string emit_assembly(const Kernel& kernel) {
  const auto show = [](const Operand& operand) {
    return to_string(operand,
                     operand.kind == Operand::Kind::Label ? format(".L{}", operand.id) : "");
  };
  std::string code;
  const auto half = [&](const Instruction& each) {
    return mc::spell(dual_mnemonic(*each.form), join(each.operands(), ", ", show));
  };
  for (size_t i = 0; i < kernel.code.size(); ++i) {
    const Instruction& instruction = kernel.code[i];
    const Form* form = instruction.form;
    if (instruction.paired) {
      code += format("  {} :: {}\n", half(instruction), half(kernel.code[++i]));
      continue;
    }
    if (form == nullptr) {
      code += show(instruction.slots[0]) + ":\n";
      continue;
    }
    code += format("  {}\n", mc::spell(form->spelling, join(instruction.operands(), ", ", show),
                                       form->modifiers, mc::spell_offset(instruction.offset)));
  }
  return wrap(kernel, code);
}

std::vector<uint8_t> emit_code_object(const Kernel& kernel) {
  const std::string bytes = encode(kernel);
  std::string text = ".ascii \"";
  text.reserve(4 * bytes.size() + 16);
  for (const unsigned char byte : bytes)
    text += {'\\', static_cast<char>('0' + byte / 64), static_cast<char>('0' + byte / 8 % 8),
             static_cast<char>('0' + byte % 8)};
  return assemble(wrap(kernel, text + "\"\n") + lds_map_directive(kernel), kernel.target->name);
}

}  // namespace rocke::machine
