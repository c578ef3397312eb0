// Prints the ops that are not control flow, into the body of one LLVM function.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "emit/flavor.h"
#include "ir/kernel.h"
#include "ir/op_table.h"
#include "ir/typing.h"
#include "support/format.h"

namespace rocke::emit {

// The op table's spellings, split once into text and placeholders.
struct Piece {
  enum class Kind : uint8_t {
    Text,
    Result,
    Temporary,
    Operand,
    Cast,
    Attribute,
    Type,
    Target,
    Flavor
  };
  Kind kind = Kind::Text;
  int index = 0;     // of the operand, attribute or type variable
  std::string text;  // the text, the temporary's name, the property after the dot, or a cast's type
};

using Line = std::vector<Piece>;

// The lines of `lowering`, which is one of `op`'s. Inline PTX is one line.
const std::vector<Line>& lines_of(const ir::OpInfo& op, const ir::Lowering& lowering);

class OpWriter {
 public:
  OpWriter(const ir::KernelDef& kernel, const Target& target, const Flavor& flavor);

  // Names values in the order that they are printed.
  const std::string& define(ir::ValueId value);
  void alias(ir::ValueId value, std::string text) { names_[value] = std::move(text); }
  const std::string& name(ir::ValueId value) const { return names_[value]; }
  const std::string& type_of(ir::ValueId value) { return spell(kernel_.types[value]); }

  template <class... Args>
  void line(std::string_view pattern, const Args&... args) {
    body.append("  ").append(rocke::format(pattern, args...)).append(suffix) += '\n';
  }
  void write(const ir::Op& op);
  std::string lds_symbol() const;

  std::string body;
  std::string suffix;  // of each instruction: its source line and its LDS array
  std::map<std::string, std::string, std::less<>> declarations;  // by intrinsic
  std::set<std::string> inputs;                                  // see Lowering::input

 private:
  struct Register {
    std::string type, value;
    char constraint;
  };

  const std::string& spell(ir::Type type);
  void write_pack(const ir::Op& op);
  void write_slice(const ir::Op& op);
  void write_piece(std::string& to, const Piece& piece, const ir::Op& op,
                   const ir::Bindings& types);
  void write_ptx(const ir::Op& op, const ir::Lowering& lowering, const ir::Bindings& types);
  std::vector<Register> unpack_registers(ir::ValueId value, const std::string& prefix);
  void pack_registers(ir::ValueId result, const std::string& from, const std::string& from_type);

  const ir::KernelDef& kernel_;
  const Target& target_;
  const Flavor& flavor_;
  std::vector<std::string> names_;
  std::map<uint32_t, std::string> spellings_;
  int next_value_ = 0;
  std::string temporary_;  // the prefix of the current op's temporaries
  int next_op_ = 0;
};

}  // namespace rocke::emit
