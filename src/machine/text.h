// The text form of the machine IR, which docs/machine.md describes.
#pragma once

#include <memory>

#include "machine/kernel.h"

namespace rocke::machine {

// What parse() reads back to the same kernel.
std::string print(const Kernel& kernel);
std::string print(const Kernel& kernel, const Instruction& instruction);
std::string print(const Kernel& kernel, const Operand& operand);

// Whether its first statement is `kernel` or `helper`, which no assembly starts with.
bool is_machine_ir(std::string_view text);

// A mistake is a CompileError that gives its line.
Kernel parse(std::string_view text, const Target& target);

// Reads one statement at a time, for front ends that make them.
class Parser {
 public:
  explicit Parser(const Target& target);
  ~Parser();
  void read(std::string_view statement, uint32_t line);
  // The kernel so far. More may be read afterwards.
  Kernel kernel() const;
  // Zero if there is none yet.
  int last_parameter_bytes() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

// The names of units in `interleave`, in the order of Unit.
inline constexpr auto kUnitNames =
    std::to_array<std::string_view>({"salu", "smem", "valu", "trans", "matrix", "lds", "vmem"});
// The keywords of pseudo-instructions, in the order of Instruction::Kind.
inline constexpr auto kKeywords =
    std::to_array<std::string_view>({"", "", "copy", "undefined", "drain", "fence", "interleave",
                                     "for", "if scc", "if", "} else", "}"});
inline constexpr auto kFileNames = std::to_array<std::string_view>({"vgpr", "agpr", "sgpr"});

}  // namespace rocke::machine
