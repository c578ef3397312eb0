// The op table, read from ops.json. docs/ir.md describes that file's notation.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/type.h"
#include "target/target.h"

namespace rocke::ir {

// One for each entry of ops.json, in its order: "buffer_load" is Opcode::BufferLoad. Those from
// the first matrix op on have a number but no enumerator; see opcode().
enum class Opcode : uint16_t {
#include "opcodes.inc"
};

enum class Effect : uint8_t {
  Pure,     // may be shared, moved and dropped
  Partial,  // undefined for some operands, so never moved out of a condition or loop
  Lanes,    // depends on which lanes run it: dropped if unused, never shared or moved
  Read,     // reads memory: dropped if unused
  Write,    // always kept, in order
};

// A set of types, such as "int|f32" or "data b32": `|` is or, a space is and.
class TypeSet {
 public:
  explicit TypeSet(std::string_view text);
  bool contains(Type type) const;
  const std::string& text() const { return text_; }

 private:
  struct Term {
    bool (*test)(Type) = nullptr;
    int bits = 0;
    std::optional<Type> exactly;
  };
  std::string text_;
  std::vector<std::vector<Term>> alternatives_;
};

// A type in a signature: a fixed one, a variable, or bool(T) or element(T) of a variable.
struct TypeExpr {
  enum class Form : uint8_t { Fixed, Variable, BoolOf, ElementOf };
  Form form = Form::Fixed;
  Type fixed;
  int variable = 0;
};

struct OperandInfo {
  std::string name;
  TypeExpr type;
};

// An integer that is part of the op: within [low, high], and one of `choices` if there are any.
struct AttributeInfo {
  std::string name;
  int64_t low = INT64_MIN, high = INT64_MAX;
  std::vector<int64_t> choices;
};

struct TypeVariable {
  std::string name;
  TypeSet allowed;
};

inline constexpr size_t kMaxTypeVariables = 3;

// How an op is written on the targets that have `feature`, for the types that meet `conditions`.
struct Lowering {
  std::optional<Feature> feature;
  std::vector<std::pair<int, TypeSet>> conditions;  // on type variables
  std::vector<std::string> llvm;                    // lines of LLVM IR, or else
  std::string ptx;                                  // inline PTX
  std::string tied;                                 // the operand that `ptx` updates in place
  std::string input;                                // what AMD's hardware must pass to the kernel
};

struct OpInfo {
  Opcode code;
  std::string name;
  std::string doc;
  std::string signature;
  Effect effect = Effect::Pure;
  // The verifier and the emitter know these by name: constants, vector packing and control flow.
  bool structural = false;
  // On targets with this feature, all lanes of a wave must run it together.
  std::optional<Feature> whole_wave;
  std::vector<OperandInfo> operands;
  std::vector<AttributeInfo> attributes;
  std::optional<TypeExpr> result;
  std::vector<TypeVariable> variables;
  std::string rule;  // a further relation between T and U, such as "wider"
  std::vector<Lowering> lowerings;
};

const std::vector<OpInfo>& op_table();
inline const OpInfo& info(Opcode code) {
  static const OpInfo* const kRows = op_table().data();
  return kRows[static_cast<size_t>(code)];
}
const OpInfo* find_op(std::string_view name);
// An unknown name is a ValueError.
Opcode opcode(std::string_view name);

}  // namespace rocke::ir
