// Checks one op against its row of the op table. The builder and the verifier share this.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "ir/kernel.h"

namespace rocke::ir {

// What an op's type variables stand for.
using Bindings = std::array<std::optional<Type>, kMaxTypeVariables>;

struct Typing {
  Bindings bindings;
  std::optional<Type> result;
};

// Types an op that is not control flow. `wanted` is its result type, which must be given where the
// operands do not decide it (a load, a conversion). A mismatch is a TypeError.
Typing type_op(const KernelDef& kernel, const Op& op, std::optional<Type> wanted);

// As above, for an op that already has its result.
Typing type_op(const KernelDef& kernel, const Op& op);

// How `target` writes the op. An op or type that it lacks is a ValueError naming who has it.
const Lowering& select_lowering(const OpInfo& op, const Bindings& bindings, const Target& target);

inline bool is_control_flow(Opcode code) {
  return code == Opcode::For || code == Opcode::While || code == Opcode::If ||
         code == Opcode::Yield;
}

}  // namespace rocke::ir
