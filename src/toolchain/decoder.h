// AMD machine code to instructions, through LLVM's disassembler. This header needs no LLVM.
//
//   v_add_f32_e64 v0, -|v1|, 1.0 clamp mul:2
//   ^ mnemonic    ^ operands     ^ modifiers
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rocke::isa {

// Named scalar registers have these numbers on every target.
constexpr uint16_t kFlatScratch = 102, kXnackMask = 104, kVcc = 106, kTtmp = 108, kM0 = 124,
                   kNull = 125, kExec = 126;

enum class OperandKind : uint8_t { Vgpr, Agpr, Sgpr, Integer, Float, Off, Symbol };

// `v1.l` and `v1.h` name the halves of a register.
enum class RegisterHalf : uint8_t { Whole, Low, High };

struct Operand {
  OperandKind kind = OperandKind::Off;
  uint16_t index = 0, count = 0;  // `v[4:7]` is index 4, count 4
  RegisterHalf half = RegisterHalf::Whole;
  bool neg = false, abs = false, sext = false;
  bool literal = false;  // an Integer printed as a bit pattern, not an inline constant
  int64_t integer = 0;
  double real = 0;
  std::string symbol;  // "src_shared_base", "src_scc"
};

// `clamp`, `offset:16`, `op_sel:[0,1]`, `dst_sel:WORD_1` or `vmcnt(3)`.
struct Modifier {
  std::string name;
  std::string text;             // what follows the name
  std::vector<int64_t> values;  // the numbers in it
};

struct Instruction {
  uint64_t address = 0;
  uint32_t size = 0;
  std::array<uint32_t, 2> words{};  // the start of the encoding
  std::string text;
  std::string mnemonic;  // empty where the bytes are no instruction
  std::vector<Operand> operands;
  std::vector<Modifier> modifiers;
  std::vector<Instruction> paired;  // the second half of a dual-issue instruction, if any

  const Modifier* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }
  // Element `position` of a modifier's numbers, or `absent`.
  int64_t value(std::string_view name, int64_t absent = 0, size_t position = 0) const;
};

// Every instruction of `code`, whose first byte is at `address`. A word that is no instruction
// gives an entry with an empty mnemonic. An `arch` that LLVM does not know is a ValueError.
std::vector<Instruction> decode(std::span<const uint8_t> code, uint64_t address,
                                std::string_view arch, int wave_size);

// Splits one line in the disassembler's spelling. Address, size and words stay zero.
Instruction parse_instruction(std::string_view text);

}  // namespace rocke::isa
