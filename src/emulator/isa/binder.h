// Binds one decoded instruction to the code that runs it. Each class of instructions has a file
// with a bind function, which asks a Binder for operands and so declares what it reads and writes.
//
// The Binder notes each operand and modifier that is asked for, and refuses an instruction that has
// any other. So a bind function must ask only for what it honours.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "emulator/finding.h"
#include "emulator/program.h"
#include "emulator/wave.h"
#include "support/text.h"

namespace rocke::emu {

// What an operand is read as. It decides the meaning of constants and of neg, abs and op_sel.
enum class Type : uint8_t {
  None,
  B8,
  B16,
  F16,
  Bf16,
  B32,
  F32,
  F16Pair,
  Bf16Pair,
  B64,
  I64,
  F64,
  Bit,        // each lane's bit of a lane mask
  Parameter,  // not an operand: a number that the instruction's name or modifiers give
  Mode,       // not an operand: the MODE register
};

constexpr unsigned bits_of(Type type) {
  if (type == Type::B8) return 8;
  if (type >= Type::B16 && type <= Type::Bf16) return 16;
  return type >= Type::B64 && type <= Type::F64 ? 64 : 32;
}

constexpr bool is_float(Type type) {
  return type == Type::F16 || type == Type::F32 || type == Type::F64;
}

struct Source {
  enum class Kind : uint8_t { Constant, Scalar, Vector };
  Kind kind = Kind::Constant;
  uint8_t count = 1;
  uint16_t reg = 0;
  uint64_t constant = 0;

  // The value of a constant or of one or two scalar registers.
  uint64_t scalar(const Wave& wave) const {
    if (kind == Kind::Constant) return constant;
    return count > 1 ? wave.pair(reg) : wave.s[reg];
  }
  // The low 32 bits in one lane.
  uint32_t at(Wave& wave, int lane) const {
    return kind == Kind::Vector ? wave.v(reg)[lane] : static_cast<uint32_t>(scalar(wave));
  }
  void require_defined(const Wave& wave, uint64_t lanes, const char* use) const;
};

class Binder {
 public:
  Binder(const Program& program, Op& op, const isa::Instruction& instruction);

  size_t operand_count() const { return instruction.operands.size(); }
  const isa::Operand& operand(size_t i) const;
  bool is_off(size_t i) const { return operand(i).kind == isa::OperandKind::Off; }
  bool is_vector(size_t i) const;

  // As those of isa::Instruction. `value` asks for one element of a list, the others for all.
  const isa::Modifier* find(std::string_view modifier);
  bool has(std::string_view modifier) { return find(modifier) != nullptr; }
  int64_t value(std::string_view modifier, int64_t absent = 0, size_t position = 0);
  // What operand i has beside its register: -v1, |v1|, sext(v1) and v1.h.
  bool is_negated(size_t i) { return take(i, kNegated).neg; }
  bool is_absolute(size_t i) { return take(i, kAbsolute).abs; }
  bool is_extended(size_t i) { return take(i, kExtended).sext; }
  bool is_high(size_t i) { return take(i, kHigh).half == isa::RegisterHalf::High; }
  // The 16-bit immediate, which the text may spell as numbers or as modifiers.
  uint32_t immediate();
  // For an instruction that has no effect on any result.
  void ignore_operands();
  // Refuses the instruction if it has something that nobody asked for.
  void require_all_taken() const;

  // Operand i, with no record of a read or a write.
  Source peek(size_t i, Type type = Type::B32);
  Source source(size_t i, Type type = Type::B32, Role role = Role::Plain);
  Source scalar_source(size_t i, Type type = Type::B32, Role role = Role::Plain);
  // These return the first register, of at least `count`.
  uint16_t vector_source(size_t i, int count = 1, Role role = Role::Plain);
  uint16_t vector_result(size_t i, int count = 1);
  uint16_t scalar_result(size_t i, int count = 1);
  // Registers that the text does not name.
  void reads(int reg, int count = 1);
  void writes(int reg, int count = 1);
  // Declares the instruction a comparison of these two.
  void compares(const Source& left, const Source& right);

  int wave_size() const { return program.descriptor.wave_size; }
  int mask_registers() const { return wave_size() / 32; }

  const Program& program;
  const Arch& arch;
  Op& op;
  const isa::Instruction& instruction;
  std::string name;  // the mnemonic without its encoding suffix, and without gfx12's "_num"

 private:
  static constexpr uint8_t kValue = 1, kNegated = 2, kAbsolute = 4, kExtended = 8, kHigh = 16;
  const isa::Operand& take(size_t i, uint8_t part);

  std::vector<uint8_t> operands_taken_;   // those parts of each
  std::vector<uint8_t> modifiers_taken_;  // a bit for each element
};

[[noreturn]] inline void wrong_operands() { unsupported("its operands are not valid"); }

// For an instruction of which it is not known what these bits of MODE do to it. Usually a wave
// rounds to nearest and keeps subnormals.
inline void require_usual_mode(const Wave& wave, uint32_t bits) {
  if (((wave.mode ^ kModeSubnormals) & bits) != 0)
    unsupported(format("the emulator does not have this instruction under MODE {:#x}", wave.mode));
}

// Throws a Finding if the emulator cannot run the instruction.
void bind_instruction(const Program& program, Op& op, const isa::Instruction& instruction);

// Refuses a vector instruction whose encoding has a modifier that its text does not.
void require_modifiers_in_text(const isa::Instruction& instruction, const Arch& arch);

// The bits of M0 that choose the registers of a relative instruction in this wave.
uint32_t index_bits(const Op& op, const Wave& wave, const Arch& arch);
// A relative instruction, with the registers that those bits choose.
isa::Instruction with_index(const Op& op, uint32_t m0, const Descriptor& descriptor);

// Each returns false for an instruction that is not of its class.
bool bind_control(Binder& b);
bool bind_relative_move(Binder& b);
bool bind_scalar(Binder& b);
bool bind_scalar_float(Binder& b);
bool bind_scalar_memory(Binder& b);
bool bind_vector(Binder& b);
bool bind_cross_lane(Binder& b);
bool bind_six_bit_conversion(Binder& b);
bool bind_matrix(Binder& b);
bool bind_lds(Binder& b);
bool bind_vector_memory(Binder& b);

// Each removes or replaces the first match, and says whether there was one.
bool strip_prefix(std::string& text, std::string_view prefix);
bool strip_suffix(std::string& text, std::string_view suffix);
bool replace(std::string& text, std::string_view from, std::string_view to);

// Rows by name. One row may have several names, separated by spaces.
template <class Entry>
class Table {
 public:
  Table(std::initializer_list<std::pair<std::string_view, Entry>> rows = {}) {
    for (const auto& [names, entry] : rows) insert(names, entry);
  }

  void insert(std::string_view names, const Entry& entry) {
    for (const std::string_view name : split(names, " ")) rows_.emplace(name, entry);
  }
  const Entry* find(const std::string& name) const {
    const auto found = rows_.find(name);
    return found == rows_.end() ? nullptr : &found->second;
  }

 private:
  std::unordered_map<std::string, Entry> rows_;
};

}  // namespace rocke::emu
