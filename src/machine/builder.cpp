#include "machine/builder.h"

#include <algorithm>
#include <bit>

#include "machine/text.h"
#include "support/numbers.h"
#include "support/text.h"
#include "toolchain/decoder.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

constexpr int kMaxParameterBytes = 4096;
constexpr size_t kMaxBuffers = 256;
constexpr size_t kMaxNameBytes = 4096;

// The passes could not follow these: they jump to computed addresses, index registers at run time,
// pair registers by bank, or belong to graphics and trap handlers.
constexpr auto kUnsupported = std::to_array<std::string_view>({"image_",
                                                               "exp",
                                                               "v_interp",
                                                               "lds_",
                                                               "ds_param",
                                                               "ds_direct",
                                                               "ds_gws",
                                                               "ds_ordered",
                                                               "ds_bvh",
                                                               "v_dual_",
                                                               "v_movrel",
                                                               "s_movrel",
                                                               "s_set_gpr_idx",
                                                               "s_setpc",
                                                               "s_swappc",
                                                               "s_call",
                                                               "s_getpc",
                                                               "s_rfe",
                                                               "s_cbranch_join",
                                                               "s_cbranch_g_fork",
                                                               "s_cbranch_i_fork",
                                                               "s_store",
                                                               "s_buffer_store",
                                                               "s_atomic",
                                                               "s_buffer_atomic",
                                                               "s_scratch",
                                                               "s_clause",
                                                               "s_setvskip",
                                                               "s_sendmsg_rtn",
                                                               "s_memtime",
                                                               "s_memrealtime",
                                                               "s_get_barrier",
                                                               "s_barrier_signal_isfirst"});

Operand kernel_arguments() { return Operand::physical(File::Sgpr, 0, 2); }

bool fits_a_word(const Operand& operand) {
  return operand.is_integer() && operand.value >= INT32_MIN && operand.value <= UINT32_MAX;
}

bool is_scalar_word(const Operand& operand) {
  return fits_a_word(operand) || (operand.in(File::Sgpr) && operand.count == 1);
}

void check_name(std::string_view what, const std::string& name) {
  if (!is_identifier(name) || name.size() > kMaxNameBytes)
    refuse(0, "{} is named {}, but a name has up to {} letters, digits and underscores.", what,
           in_quotes(name), kMaxNameBytes);
}

void check_axis(int axis) {
  if (axis < 0 || axis > 2) refuse(0, "an axis is 0, 1 or 2, not {}.", axis);
}

}  // namespace

Builder::Builder(std::string name, const Target& target) {
  if (!target.isa || !target.isa->code)
    refuse(0, "the machine IR is for CDNA 3 and 4 and RDNA 3 and 4, which {} is not.", target.name);
  check_name("the kernel", name);
  kernel_.name = std::move(name);
  kernel_.target = &target;
}

Kernel Builder::finish() && {
  if (!open_.empty()) refuse(open_.back().line, "this loop or condition has no end.");
  const Code& code = kernel_.code;
  if (code.empty() || !(code.back().is("s_endpgm") || code.back().is("s_branch"))) op("s_endpgm");
  std::vector<int> placed(kernel_.labels.size());
  for (const Instruction& instruction : code)
    if (instruction.kind == Kind::Label && ++placed[instruction.slots[0].id] > 1)
      refuse(instruction.line, "`{}` appears twice.", print(kernel_, instruction));
  for (const Instruction& instruction : code)
    for (const Operand& operand : instruction.operands())
      if (operand.kind == Operand::Kind::Label && placed[operand.id] == 0)
        refuse(instruction.line, "`{}` names a label that is nowhere.",
               print(kernel_, instruction));
  return std::move(kernel_);
}

int Builder::parameter(std::string name, int64_t bytes) {
  if (kernel_.hidden_arguments)
    refuse(0, "parameters come before the first use of the grid's size.");
  const bool pointer = bytes == kPointer;
  const std::vector<Parameter>& all = kernel_.parameters;
  const int end = all.empty() ? 0 : all.back().offset + all.back().bytes;
  if (bytes < 0 || bytes > kMaxParameterBytes - end)
    refuse(0, "parameter {} has {} bytes, but all together may have {}.", in_quotes(name), bytes,
           kMaxParameterBytes);
  const int size = pointer ? 8 : static_cast<int>(bytes);
  const int alignment = power_of_two_from(size);
  kernel_.parameters.push_back(
      {std::move(name), pointer, size, round_up(end, std::min(alignment, 16))});
  return static_cast<int>(all.size() - 1);
}

int Builder::lds(std::string name, int64_t bytes, int64_t alignment) {
  check_name("an LDS buffer", name);
  const int most = kernel_.target->lds_bytes;
  if (bytes < 0 || bytes > most)
    refuse(0, "@{} has {} bytes; {} has {} of LDS.", name, bytes, kernel_.target->name, most);
  if (alignment < 1 || alignment > most || !is_power_of_two(alignment))
    refuse(0, "the alignment of @{} is {}, but must be a power of two.", name, alignment);
  if (kernel_.buffers.size() == kMaxBuffers)
    refuse(0, "a kernel has at most {} LDS buffers.", kMaxBuffers);
  kernel_.buffers.push_back(
      {std::move(name), static_cast<int>(bytes), static_cast<int>(alignment)});
  return static_cast<int>(kernel_.buffers.size() - 1);
}

Operand Builder::declare(File file, int64_t count, std::string name, Operand pin) {
  if (count < 1 || count > kMaxRegisterLength)
    refuse(0, "a register is 1 to {} dwords long, not {}.", kMaxRegisterLength, count);
  if (kernel_.budget(file) == 0) refuse(0, "{} has no AGPRs. Use VGPRs.", kernel_.target->name);
  if (kernel_.registers.size() >= 8 * kMaxInstructions)
    refuse(0, "a kernel has at most {} registers.", 8 * kMaxInstructions);
  if (pin) {
    if (pin.kind != Operand::Kind::Physical || pin.file != file || pin.count != count ||
        (file == File::Sgpr && pin.value >= mc::kNamedSgprs))
      refuse(0, "%{} must be pinned to {} numbered registers of its own file.", name, count);
    check(pin, false);
  }
  const Operand reg = kernel_.add_register(file, static_cast<int>(count), std::move(name));
  if (pin) kernel_.registers.back().pin = static_cast<int>(pin.value);
  return reg;
}

void Builder::check(const Operand& operand, bool aligned) const {
  if (!operand.is_register()) return;
  int64_t first = operand.value;
  if (operand.kind == Operand::Kind::Virtual) {
    const Register& reg = kernel_.registers.at(operand.id);
    if (first < 0 || operand.count < 1 || first + operand.count > reg.count)
      refuse(0, "{} is not inside a register of {} dwords.", print(kernel_, operand), reg.count);
    if (reg.pin < 0) return;
    first += reg.pin;
  } else if (operand.file == File::Sgpr && first >= mc::kNamedSgprs) {
    return;
  }
  const bool exists = operand.file == File::Vgpr || kernel_.target->has(Feature::Agprs);
  const int most = operand.file == File::Sgpr ? kernel_.rules().sgprs : exists ? 256 : 0;
  if (first < 0 || operand.count < 1 || first + operand.count > most)
    refuse(0, "{} has no {}.", kernel_.target->name, print(kernel_, operand));
  if (const int step = kernel_.alignment(operand.file, operand.count); aligned && first % step != 0)
    refuse(0, "{} must start at a multiple of {}.", print(kernel_, operand), step);
}

void Builder::check_pseudo(const Instruction& instruction) {
  const auto& [a, b, c, d, e, f] = instruction.slots;
  const auto need = [&](bool holds, size_t operands, std::string_view what) {
    const bool plain = std::ranges::none_of(instruction.operands(), &Operand::flags);
    if (!holds || !plain || instruction.size != operands)
      refuse(0, "`{}` needs {}.", print(kernel_, instruction), what);
  };
  switch (instruction.kind) {
    case Kind::Copy:
      need(a.is_register() &&
               (b.is_register() ? b.count == a.count && (!a.in(File::Sgpr) || b.in(File::Sgpr))
                                : fits_a_word(b)),
           2,
           "a register, then one of the same length or a 32-bit integer. Only v_readfirstlane_b32 "
           "moves a vector register to a scalar one");
      break;
    case Kind::Undefined: need(a.kind == Operand::Kind::Virtual, 1, "a virtual register"); break;
    case Kind::For:
      need(a.in(File::Sgpr) && std::ranges::all_of(instruction.operands(), is_scalar_word) &&
               (!d.is_integer() || d.value > 0),
           4, "an SGPR, then two bounds and a positive step in SGPRs or as 32-bit integers");
      break;
    case Kind::IfLanes:
      need(a.in(File::Sgpr) && a.count == kernel_.mask_length(), 1,
           format("a lane mask in {} SGPRs", kernel_.mask_length()));
      break;
    case Kind::Else:
      if (open_.empty() || open_.back().kind == Kind::For || open_.back().kind == Kind::Else)
        refuse(0, "this `else` follows no `if`.");
      open_.back().kind = Kind::Else;
      break;
    case Kind::End:
      if (open_.empty()) refuse(0, "there is no loop or condition to end.");
      open_.pop_back();
      break;
    default: break;
  }
  if (!instruction.opens()) return;
  if (open_.size() == kMaxNesting)
    refuse(0, "loops and conditions nest {} deep at most.", kMaxNesting);
  open_.push_back(instruction);
}

Instruction& Builder::append(Instruction instruction) {
  if (kernel_.code.size() >= kMaxInstructions)
    refuse(0, "a kernel has at most {} instructions.", kMaxInstructions);
  instruction.line = line;
  instruction.stage = stage;
  for (const Operand& operand : instruction.operands()) check(operand, instruction.form != nullptr);
  if (instruction.form == nullptr) check_pseudo(instruction);
  return kernel_.code.emplace_back(instruction);
}

Instruction& Builder::op(std::string_view mnemonic, std::span<const Operand> operands,
                         std::string_view modifiers, int64_t offset) {
  if (!is_identifier(mnemonic)) refuse(0, "{} is no instruction.", in_quotes(mnemonic));
  const auto starts = [&](std::string_view prefix) {
    return normalized(mnemonic).starts_with(prefix);
  };
  if (std::ranges::any_of(kUnsupported, starts))
    refuse(0, "the machine IR does not support {}. Write that kernel in plain assembly.", mnemonic);
  for (const Operand& operand : operands) check(operand, true);
  const Instruction instruction = kernel_.make(mnemonic, operands, modifiers, offset);
  const bool jumps = instruction.on(Unit::Branch) && !instruction.is("s_endpgm");
  if (jumps != (std::ranges::count(operands, Operand::Kind::Label, &Operand::kind) == 1))
    refuse(0, "`{}`: a branch takes a label, and nothing else does.", print(kernel_, instruction));
  return append(instruction);
}

void Builder::copy(Operand to, Operand from) {
  append(Instruction::pseudo(Kind::Copy, {to, from}));
}

void Builder::argument(Operand to, int parameter) {
  const Parameter& about = kernel_.parameters.at(parameter);
  if (!to.in(File::Sgpr) || to.count != ceil_div(about.bytes, 4))
    refuse(0, "parameter {} needs {} SGPRs.", in_quotes(about.name), ceil_div(about.bytes, 4));
  for (int done = 0; done < to.count;) {
    const int length = std::min<int>(16, std::bit_floor(static_cast<unsigned>(to.count - done)));
    op(length == 1 ? "s_load_dword" : format("s_load_dwordx{}", length),
       {to.part(done, length), kernel_arguments(), number(about.offset / 4 * 4 + 4 * done)});
    done += length;
  }
  if (about.offset % 4 != 0) op("s_lshr_b32", {to, to, number(about.offset % 4 * 8)});
}

void Builder::thread_id(Operand to, int axis) {
  check_axis(axis);
  op("v_bfe_u32", {to, Operand::physical(File::Vgpr, 0), number(10 * axis), number(10)});
}

void Builder::block_id(Operand to, int axis) {
  check_axis(axis);
  const auto scalar = [](int index) { return Operand::physical(File::Sgpr, index); };
  if (!kernel_.target->isa->ids_in_ttmp)
    op("s_mov_b32", {to, scalar(2 + axis)});
  else if (axis == 0)
    op("s_mov_b32", {to, scalar(isa::kTtmp + 9)});
  else
    op(axis == 1 ? "s_and_b32" : "s_lshr_b32",
       {to, scalar(isa::kTtmp + 7), number(axis == 1 ? 0xffff : 16)});
}

void Builder::grid_size(Operand to, int axis) {
  check_axis(axis);
  kernel_.hidden_arguments = true;
  op("s_load_dword", {to, kernel_arguments(), number(kernel_.hidden_offset() + 4 * axis)});
}

void Builder::workgroup_size(Operand to, int axis) {
  check_axis(axis);
  kernel_.hidden_arguments = true;
  op("s_load_dword", {to, kernel_arguments(), number(kernel_.hidden_offset() + 12 + axis / 2 * 4)});
  op(axis == 1 ? "s_lshr_b32" : "s_and_b32", {to, to, number(axis == 1 ? 16 : 0xffff)});
}

void Builder::barrier(int buffer) {
  append(Instruction::pseudo(Kind::Drain)).buffer = static_cast<int16_t>(buffer);
  if (kernel_.rules().split_barrier) {
    op("s_barrier_signal", {number(-1)});
    op("s_barrier_wait", {number(-1)});
  } else {
    op("s_barrier");
  }
  // A workgroup may span two compute units, each with a first-level cache of its own.
  if (buffer == Instruction::kAnyBuffer)
    for (const auto& [name, bits] : kernel_.rules().invalidate_in_workgroup) op(name, {}, bits);
}

void Builder::loop(Operand index, Operand lower, Operand upper, Operand step,
                   const std::function<void()>& body) {
  append(Instruction::pseudo(Kind::For, {index, lower, upper, step}));
  body();
  append(Instruction::pseudo(Kind::End));
}

void Builder::branch(Operand mask, const std::function<void()>& then,
                     const std::function<void()>& otherwise) {
  append(mask ? Instruction::pseudo(Kind::IfLanes, {mask}) : Instruction::pseudo(Kind::If));
  then();
  if (otherwise) {
    append(Instruction::pseudo(Kind::Else));
    otherwise();
  }
  append(Instruction::pseudo(Kind::End));
}

}  // namespace rocke::machine
