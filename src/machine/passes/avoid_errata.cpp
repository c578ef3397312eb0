// Instructions that assemble, but that some GPU gets wrong however long it waits. The direct code
// generator selects none of them; an author of machine IR may.
#include <algorithm>

#include "machine/passes.h"
#include "machine/text.h"
#include "toolchain/decoder.h"
#include "toolchain/errata.h"

namespace rocke::machine {
namespace {

[[noreturn]] void object(const Kernel& kernel, const Instruction& instruction,
                         std::string_view why) {
  refuse(instruction.line, "{} gets `{}` wrong, because {}.", kernel.target->name,
         print(kernel, instruction), why);
}

// The first two sources commute, and the first may take its low lane from either half.
void mend_packed(const Kernel& kernel, Instruction& instruction) {
  const Form& form = *instruction.form;
  isa::Instruction parsed = isa::parse_instruction(form.mnemonic + " " + form.modifiers);
  if (!selects_halves_unsafely(parsed)) return;
  for (isa::Modifier& modifier : parsed.modifiers)
    if (modifier.values.size() > 1) std::swap(modifier.values[0], modifier.values[1]);
  if (selects_halves_unsafely(parsed))
    object(kernel, instruction,
           "op_sel picks a high half past the first source. Use two v_fma_f32");
  std::swap(instruction.slots[1], instruction.slots[2]);
  const std::string modifiers = join(parsed.modifiers, " ", [](const isa::Modifier& each) {
    return each.values.empty() ? each.name : format("{}:[{}]", each.name, join(each.values, ","));
  });
  instruction.form = kernel.make(form.name, instruction.operands(), modifiers).form;
}

void mend(const Kernel& kernel, Instruction& instruction) {
  const Form& form = *instruction.form;
  if (kernel.target->isa->drops_low_lane && form.is("v_pk_")) mend_packed(kernel, instruction);
  if ((form.spelling == "v_cvt_f32_fp8_e32" || form.spelling == "v_cvt_f32_bf8_e32") &&
      kernel.has_erratum("cvt-fp8-vop1-bug"))
    instruction.form =
        kernel.make(form.mnemonic + "_sdwa", instruction.operands(), "src0_sel:BYTE_0").form;
  if ((form.is("v_mad_u64_u32") || form.is("v_mad_i64_i32")) &&
      instruction.touches(instruction.reads(), instruction.slots[0]) &&
      kernel.has_erratum("mad-intra-fwd-bug"))
    object(kernel, instruction, "its result overlaps a source. Give the result other registers");
  const auto scalar = [](const Operand& operand) { return operand.in(File::Sgpr); };
  if (instruction.offset < 0 && form.is("scratch_") &&
      std::ranges::any_of(instruction.operands(), scalar) &&
      kernel.has_erratum("negative-scratch-offset-bug"))
    object(kernel, instruction, "it adds a negative offset to an SGPR. Subtract from the SGPR");
}

bool writes_half_of_vcc(const Instruction& instruction) {
  const Operand& result = instruction.slots[0];
  return (instruction.named_writes() & mc::kVcc) != 0 && result.in(File::Sgpr) && result.count == 1;
}

}  // namespace

void avoid_errata(Kernel& kernel) {
  for (Instruction& instruction : kernel.code)
    if (instruction.form != nullptr) mend(kernel, instruction);

  if (!kernel.target->isa->stale_vccz || std::ranges::none_of(kernel.code, writes_half_of_vcc))
    return;
  for (const Instruction& instruction : std::exchange(kernel.code, {})) {
    if (instruction.is("s_cbranch_vcc"))
      kernel.code.push_back(kernel.make("s_mov_b64", {kernel.vcc(), kernel.vcc()}));
    kernel.code.push_back(instruction);
  }
}

}  // namespace rocke::machine
