// AMD's instructions as LLVM's machine-code layer knows them. This header needs no LLVM.
//
// Nothing of the instruction set is written down here. The first time that a mnemonic is used with
// operands of some shape, LLVM's assembler reads a sample of it. That says whether it is legal,
// which operands it reads and writes, and where they go in the encoding. The answer is kept as a
// Form, so later instructions of that shape cost one look-up and no parsing.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "target/target.h"

namespace rocke::mc {

enum class File : uint8_t { Vgpr, Agpr, Sgpr };

struct Operand {
  // A Word is any other text, such as `off`, `1.0` or `hwreg(HW_REG_MODE)`. To the table, a Label
  // and a Buffer (an address in LDS) are integers.
  enum class Kind : uint8_t { None, Virtual, Physical, Integer, Word, Label, Buffer };
  static constexpr uint8_t kNeg = 1, kAbs = 2, kSext = 4;

  Kind kind = Kind::None;
  File file = File::Vgpr;
  uint8_t flags = 0;
  uint8_t count = 0;  // of registers
  int32_t id = 0;     // which virtual register, word, label or buffer
  int64_t value =
      0;  // an integer, or the first register: its number, or its place in a virtual one

  static Operand integer(int64_t value) { return {.kind = Kind::Integer, .value = value}; }
  static Operand physical(File file, int first, int count = 1) {
    return {Kind::Physical, file, 0, static_cast<uint8_t>(count), 0, first};
  }
  static Operand word(std::string_view text);

  explicit operator bool() const { return kind != Kind::None; }
  bool is_register() const { return kind == Kind::Virtual || kind == Kind::Physical; }
  bool is_integer() const { return kind == Kind::Integer; }
  bool in(File wanted) const { return is_register() && file == wanted; }
  // `length` of its registers, from the one at `first`.
  Operand part(int first, int length = 1) const {
    return {kind, file, flags, static_cast<uint8_t>(length), id, value + first};
  }
  bool operator==(const Operand&) const = default;
};

// Scalar registers from kNamedSgprs on have names, and the numbers of toolchain/decoder.h.
inline constexpr int kNamedSgprs = 106;
inline constexpr size_t kMaxOperands = 6;

// In assembly syntax. `name` stands for a virtual register, a label or a buffer.
std::string to_string(const Operand& operand, std::string_view name = {});

// A line of assembly, with `offset:` and that text where the assembler wants it, unless it is
// empty.
std::string spell(std::string_view mnemonic, std::string_view operands,
                  std::string_view modifiers = {}, std::string_view offset = {});
inline std::string spell_offset(int64_t bytes) { return bytes == 0 ? "" : std::to_string(bytes); }

enum class Unit : uint8_t {
  Scalar,
  ScalarMemory,
  Vector,
  Transcendental,
  Matrix,
  Lds,
  Memory,
  Branch,
  Control,  // waits, barriers and the like
};

// Bits for the named registers.
enum Named : uint8_t { kVcc = 1, kExec = 2, kM0 = 4, kScc = 8 };

struct Form {
  std::string name;       // as the author wrote it
  std::string mnemonic;   // the target's own name for it, without the encoding
  std::string spelling;   // with the encoding, such as v_add_f32_e64
  std::string modifiers;  // all but the offset
  Unit unit = Unit::Control;
  uint8_t reads = 0, writes = 0;              // a bit for each operand that is a numbered register
  uint8_t named_reads = 0, named_writes = 0;  // whether they are operands or implied
  bool stores = false;
  bool to_lds = false;  // a load from global memory that writes LDS
  int passes = 0;       // of an MFMA, four cycles each

  bool is_valu() const { return unit >= Unit::Vector && unit <= Unit::Matrix; }
  bool is(std::string_view prefix) const { return mnemonic.starts_with(prefix); }
  bool mentions(std::string_view part) const { return mnemonic.find(part) != std::string::npos; }
};

// An instruction, apart from where it stands.
struct Request {
  std::string_view name;
  std::span<const Operand> operands;
  std::string_view modifiers;
  int64_t offset = 0;
};

// Safe to share between threads. Forms live as long as the process.
class InstructionTable {
 public:
  static const InstructionTable& of(const Target& target);
  ~InstructionTable();

  // Nothing if the target has no such instruction; `why` then gets the assembler's reason.
  const Form* find(const Request& request, std::string* why = nullptr) const;

  // Whether LLVM gives the target this feature, such as "valu-trans-use-hazard".
  bool has_erratum(std::string_view feature) const;

  // Appends the machine code. Registers are physical, and the form is what find() gave.
  void encode(const Form& form, std::span<const Operand> operands, int64_t offset,
              std::string& code) const;

 private:
  explicit InstructionTable(const Target& target);
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rocke::mc
