// A kernel written in Python, as a small program of builder and tile calls. It holds no Python, and
// replays at any value of its parameters. docs/formats.md describes the JSON.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/operation.h"

namespace rocke::lang {

inline constexpr size_t kMaxProgramBytes = size_t{4} << 20;
inline constexpr size_t kMaxProgramDepth = 200;
inline constexpr int kRevision = 2;

// In the order of the table in program.cpp, which gives each its name and number of children.
enum class Syntax : uint8_t {
  Block,
  Assign,
  Update,
  If,
  For,
  While,
  Assert,
  None,
  Bool,
  Integer,
  Real,
  String,
  Type,
  Name,
  Builtin,
  Global,
  Tuple,
  List,
  Unary,
  Binary,
  And,
  Or,
  Choose,
  Call,
  Keyword,
  Star,
  Attribute,
  Index,
  Slice,
  Function,
  Comprehension,
};

struct Node {
  Syntax kind = Syntax::None;
  uint32_t line = 0;
  std::string text;
  int64_t number = 0;
  std::vector<Node> children;

  const Node& operator[](size_t i) const { return children.at(i); }
};

using Constant = std::variant<int64_t, std::string>;
using Arguments = std::map<std::string, Constant>;

// The value of an optional tensor that is left out, and of a function parameter that is None.
inline constexpr const char* kAbsent = "none";

// A parameter of the author's function.
struct Declared {
  // The constant of a Real is its text, and that of a Function one of `choices`, a verb or kAbsent.
  enum class Kind : uint8_t { Tensor, Scalar, Integer, String, Real, Function };
  std::string name;
  Kind kind;
  std::optional<DType> dtype;
  std::optional<int> rank;
  std::optional<Constant> usual;               // of a compile-time parameter
  bool python = false;                         // a scalar declared as `float`: see wide.h
  bool optional = false;                       // a tensor that may be None
  std::map<std::string, size_t> choices = {};  // by name, their places in Program::functions

  bool is_constant() const { return kind != Kind::Tensor && kind != Kind::Scalar; }
};

// The value in the one spelling that specs have for it. A Real also takes an integer.
Constant canonical_constant(const Declared& declared, Constant value);

struct Program {
  struct Function {
    std::string file;
    Node node;
  };

  std::string json;
  std::string name;
  // Of the language that it was written in. A stored program keeps the meaning that it had.
  int revision = 1;
  std::vector<Declared> declared;
  std::vector<Function> functions;  // the kernel, then those that it calls
  bool prints = false;
  std::vector<Arguments> configs;  // see configs.h; all name the same constants
};

// Anything damaged or past the limits is a ValueError.
std::shared_ptr<const Program> read_program(std::string_view json);

// What a kernel is specialised on: the compile-time parameters, and each tensor's TensorForm.
struct Parameter {
  std::string name;
  bool is_string;
  std::optional<Constant> usual;
};
std::vector<Parameter> parameters_of(const Program& program);

// "BLOCK=128 x=f32:u:4", and back. In a string, a space or percent sign is %20 or %25.
std::string to_spec(const Arguments& arguments);
Arguments parse_arguments(const Program& program, std::string_view spec);

// An error starts with the author's file and line.
ir::KernelDef build(const Program& program, const Target& target, const Arguments& arguments);

// The function as a GEMM's epilogue: of one element, any of `row` and `column`, and `operands`
// more.
ir::KernelDef build_epilogue(const Program& program, int operands);

// The program as an op. Its ports are the tensors, and its options all other parameters. One that
// prints has a last port, "print_log", of i32.
std::shared_ptr<const Operation> as_operation(std::shared_ptr<const Program> program);
// Null for an op that as_operation did not make.
const Program* program_of(const Operation& operation);

}  // namespace rocke::lang
