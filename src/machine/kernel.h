// A kernel as a list of real instructions, whose registers may still be virtual.
//
// It is not in SSA form: a register holds what was last written to it, as in assembly, so a value
// that a loop carries is just a register that the loop writes.
#pragma once

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/lds_array.h"
#include "target/instruction_set.h"
#include "toolchain/instruction_table.h"

namespace rocke::machine {

using mc::File;
using mc::Form;
using mc::Operand;
using mc::Unit;

inline constexpr size_t kMaxInstructions = size_t{1} << 17;
inline constexpr size_t kMaxNesting = 64;
inline constexpr int kMaxRegisterLength = 128;

// A 32-bit constant.
inline Operand number(int64_t value) { return Operand::integer(static_cast<int32_t>(value)); }

// These need no literal, whatever the type of the operand.
inline bool is_small_integer(const Operand& operand) {
  return operand.is_integer() && operand.value >= -16 && operand.value <= 64;
}

// These need none as an operand of 32 bits.
inline bool is_inline(const Operand& constant) {
  // 0.5, 1, 2 and 4 as f32, of either sign.
  const auto magnitude = static_cast<uint32_t>(constant.value) & 0x7fffffff;
  return is_small_integer(constant) ||
         (magnitude >= 0x3f000000 && magnitude <= 0x40800000 && magnitude % 0x800000 == 0);
}

// Whether two physical ranges share a register.
inline bool overlap(const Operand& a, const Operand& b) {
  return a.is_register() && b.in(a.file) && a.value < b.value + b.count &&
         b.value < a.value + a.count;
}

struct Instruction {
  enum class Kind : uint8_t {
    Real,
    Label,       // (label)
    Copy,        // (to, from): any length, between any files; free if both get the same registers
    Undefined,   // (register): what it held no longer matters
    Drain,       // waits for LDS accesses and loads into `buffer`; with no buffer, for all memory
    Fence,       // the scheduler moves nothing across it
    Interleave,  // (groups...): the order for the scheduler; each has a Unit as id, and a count
    For,         // (index, lower, upper, step)
    If,          // on SCC
    IfLanes,     // (mask)
    Else,
    End,
  };
  static constexpr int16_t kAnyBuffer = -1;

  Kind kind = Kind::Real;
  uint8_t size = 0;               // of operands
  uint8_t stage = 0;              // in a pipelined loop
  bool offset_in_buffer = false;  // the offset counts from the start of `buffer`
  bool paired = false;            // it is issued with the next: see dual_issue.h
  int16_t buffer = kAnyBuffer;    // the only LDS that it touches
  int16_t array = -1;             // the one of Kernel::arrays that it must stay inside
  int32_t offset = 0;
  uint32_t line = 0;
  const Form* form = nullptr;
  std::array<Operand, mc::kMaxOperands> slots{};

  static Instruction pseudo(Kind kind, std::initializer_list<Operand> operands = {});

  std::span<Operand> operands() { return {slots.data(), size}; }
  std::span<const Operand> operands() const { return {slots.data(), size}; }
  bool opens() const { return kind >= Kind::For && kind <= Kind::IfLanes; }  // a loop or condition
  bool on(Unit unit) const { return form != nullptr && form->unit == unit; }
  bool is(std::string_view prefix) const { return form != nullptr && form->is(prefix); }
  bool is_valu() const { return form != nullptr && form->is_valu(); }
  bool touches_lds() const { return on(Unit::Lds) || (form != nullptr && form->to_lds); }

  // A bit for each operand that is a numbered register.
  unsigned reads() const { return form ? form->reads : pseudo_roles(false); }
  unsigned writes() const { return form ? form->writes : pseudo_roles(true); }
  // Bits of mc::Named.
  unsigned named_reads() const { return form ? form->named_reads : pseudo_named(false); }
  unsigned named_writes() const { return form ? form->named_writes : pseudo_named(true); }

  template <class Visit>
  void each(unsigned roles, const Visit& visit) const {
    for (size_t i = 0; roles >> i != 0; ++i)
      if ((roles >> i & 1) != 0) visit(slots[i]);
  }

  bool touches(unsigned roles, const Operand& reg) const {
    bool found = false;
    each(roles, [&](const Operand& own) { found = found || overlap(own, reg); });
    return found;
  }

 private:
  unsigned pseudo_roles(bool written) const;
  unsigned pseudo_named(bool written) const;
};

using Code = std::vector<Instruction>;

struct Register {
  std::string name;  // may be empty
  File file = File::Vgpr;
  int count = 1;
  int pin = -1;             // its first physical register, if the author chose it
  bool whole_wave = false;  // written whatever EXEC says, so it never shares a register
  bool reloaded = false;    // made by spilling, and never spilled itself
  // For dual issue, those of a group start at one parity, or if `odd` at the other. Group 0 is
  // even.
  int parity_group = -1;
  bool odd = false;
};

struct Parameter {
  std::string name;
  bool pointer = false;
  int bytes = 0;
  int offset = 0;
};

struct LdsBuffer {
  std::string name;
  int bytes = 0;
  int alignment = 16;
  int address = -1;  // until it is placed
};

struct Kernel {
  std::string name;
  const Target* target = nullptr;
  int block_size = kMaxBlockSize;  // the most threads of a workgroup
  int vgpr_budget = 0;             // VGPRs and AGPRs together; 0 for what the block size allows
  int sgpr_budget = 0;
  int scratch_bytes = 0;  // of each lane
  int spilled_vgprs = 0, spilled_sgprs = 0;
  bool hidden_arguments = false;  // the grid and block sizes follow the parameters
  std::vector<Parameter> parameters;
  std::vector<LdsBuffer> buffers;
  std::vector<LdsArray> arrays;  // of an IR kernel: only the sanitizer tells them apart
  std::vector<Register> registers;
  std::vector<std::string> labels;  // a name may be empty
  Code code;

  Operand add_register(File file, int count = 1, std::string label = {});
  Operand whole(int id) const;  // all of a virtual register
  Operand add_label(std::string label = {});
  // Renumbers the others.
  void drop_unused_registers();

  // A real instruction. What the target lacks is a CompileError.
  Instruction make(std::string_view mnemonic, std::span<const Operand> operands,
                   std::string_view modifiers = {}, int64_t offset = 0) const;
  Instruction make(std::string_view mnemonic, std::initializer_list<Operand> operands = {},
                   std::string_view modifiers = {}, int64_t offset = 0) const {
    return make(mnemonic, std::span(operands), modifiers, offset);
  }
  // Adds to the code an instruction that a pass made for this line of the author's.
  void append(uint32_t line, const Instruction& made) { code.emplace_back(made).line = line; }
  void append(uint32_t line, std::string_view mnemonic, std::initializer_list<Operand> operands) {
    append(line, make(mnemonic, operands));
  }

  const CodeRules& rules() const { return *target->isa->code; }
  bool has_erratum(std::string_view feature) const {
    return mc::InstructionTable::of(*target).has_erratum(feature);
  }
  int mask_length() const { return target->wave_size / 32; }
  // "s_and" as the instruction for lane masks: s_and_b64 or s_and_b32.
  std::string for_masks(std::string_view stem) const;
  Operand exec() const;
  Operand vcc() const;

  // How many registers of a file it may use. The two vector files share one budget.
  int budget(File file) const;
  int vector_budget() const;
  // The vector registers of each of so many waves on a SIMD.
  int registers_for(int waves) const;
  // How many workgroups share a compute unit if each wave uses so many vector registers.
  int workgroups_with(int used) const;
  // The most vector registers that keep as many workgroups there as `used` does.
  int vector_allowance(int used) const;
  // What the first register of a range must be a multiple of.
  int alignment(File file, int count) const;
  int lds_bytes() const;
  int hidden_offset() const;
};

// A CompileError that starts with the line, if there is one.
template <class... Args>
[[noreturn]] void refuse(uint32_t line, std::string_view pattern, const Args&... args) {
  throw CompileError((line > 0 ? format("line {}: ", line) : "") + format(pattern, args...));
}

}  // namespace rocke::machine
