// Writes instructions for the selector. It makes their operands legal, computes each pure one only
// once, and lifts it out of a loop that always runs it if nothing in that loop feeds it.
#pragma once

#include <unordered_map>

#include "machine/builder.h"

namespace rocke::machine {

using Operands = std::vector<Operand>;

// Whether the scalar ALU can read it.
inline bool is_scalar(const Operand& operand) {
  return !operand.is_register() || operand.file == File::Sgpr;
}

class Emitter {
 public:
  explicit Emitter(Builder& builder) : kernel(builder.kernel()), builder_(builder), scopes_(1) {}

  Kernel& kernel;

  bool has(Feature feature) const { return kernel.target->has(feature); }
  Operand fresh(File file, int count = 1);
  Operand fresh_mask() { return fresh(File::Sgpr, kernel.mask_length()); }
  // From here on it changes in the current scope, so what reads it stays there.
  void claim(const Operand& reg) { levels_[reg.id] = scopes_.size() - 1; }

  // Pure instructions. Each gives its result.
  Operand vector(std::string_view mnemonic, std::initializer_list<Operand> sources, int count = 1,
                 std::string_view modifiers = {});
  Operand compare(std::string_view mnemonic, Operand a, Operand b);
  Operand scalar(std::string_view mnemonic, std::initializer_list<Operand> sources, int count = 1);
  // Pure instructions that must stay together, as those that pass on SCC or a carry do.
  void together(std::span<const Instruction> instructions);

  // A vector instruction whose first `results` operands are written. Scalar sources that it cannot
  // take are moved to registers; one at `fixed` or after stays as it is.
  Instruction legal(std::string_view mnemonic, Operands operands, size_t results = 1,
                    std::string_view modifiers = {}, size_t fixed = mc::kMaxOperands);

  // These stay where they are written.
  Instruction& push(const Instruction& instruction) {
    return scopes_.back().code.emplace_back(instruction);
  }
  Instruction& op(std::string_view mnemonic, std::initializer_list<Operand> operands = {},
                  std::string_view modifiers = {}, int64_t offset = 0) {
    return push(kernel.make(mnemonic, operands, modifiers, offset));
  }
  void mark(Instruction::Kind kind, std::initializer_list<Operand> operands = {}) {
    push(Instruction::pseudo(kind, operands));
  }
  void copy(Operand to, std::span<const Operand> words);
  // What the builder writes in `write`: here, or with `outermost` before all open control flow.
  void build(const std::function<void(Builder&)>& write, bool outermost = false);

  Operand in_vgpr(Operand operand);
  // Of a value that all active lanes share.
  Operand in_sgpr(Operand word);
  // The words as one aligned range of `file`.
  Operand range(std::span<const Operand> words, File file);
  // As range, in whichever vector file they already are.
  Operand data(std::span<const Operand> words);

  // The code of a region is kept apart until it is closed.
  void open(bool loop);
  Code close();
  void append(const Code& code);
  Code& code() { return scopes_.back().code; }

 private:
  struct Scope {
    Code code;
    std::unordered_map<std::string, Operand> known;
    size_t loop = 0;  // its own index if it is a loop, or 0
  };

  size_t home_of(std::span<const Operand> sources) const;
  // The result of an earlier `make` with the same tag and sources, or else of this one.
  Operand once(const void* tag, std::span<const Operand> sources, File file, int count,
               const std::function<void(Operand, Code&)>& make);
  Operand pure(Instruction instruction);

  Builder& builder_;
  std::vector<Scope> scopes_;
  std::vector<size_t> levels_;  // the scope in which each register changes
  std::string key_;
};

}  // namespace rocke::machine
