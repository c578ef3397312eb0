// Integer arithmetic on words and on pairs of them. It runs in the scalar ALU where every operand
// is scalar, and folds constants. A condition is a lane mask, or the constant 0 or -1.
#pragma once

#include <map>

#include "ir/op_table.h"
#include "machine/select/emitter.h"

namespace rocke::machine {

struct Pair {
  Operand low, high;
};

// Whether Integers::apply takes it.
bool is_binary(ir::Opcode op);
bool is_min_or_max(ir::Opcode op);

enum class Relation : uint8_t { Eq, Ne, Lt, Le, Gt, Ge, Ult, Ule, Ugt, Uge };

class Integers {
 public:
  explicit Integers(Emitter& emitter) : e_(emitter) {}

  Operand apply(ir::Opcode op, Operand a, Operand b);
  Operand apply(ir::Opcode op, Operand a, int64_t b) { return apply(op, a, number(b)); }
  Pair apply(ir::Opcode op, Pair a, Pair b);
  Operand compare(Relation relation, Operand a, Operand b);
  Operand compare(Relation relation, Pair a, Pair b);
  Operand select(Operand condition, Operand a, Operand b);
  Pair select(Operand condition, Pair a, Pair b) {
    return {select(condition, a.low, b.low), select(condition, a.high, b.high)};
  }

  // The quotient and the remainder.
  std::array<Operand, 2> divide(Operand a, Operand b, bool is_signed);
  std::array<Pair, 2> divide(Pair a, Pair b, bool is_signed);

  // `bits` bits from bit `first`, extended to a word.
  Operand field(Operand word, int first, int bits, bool is_signed);
  Pair widen(Operand word, bool is_signed) {
    return {word, is_signed ? apply(ir::Opcode::Ashr, word, 31) : number(0)};
  }
  // In a range of two registers.
  Operand joined(Pair pair);
  Operand popcount(Operand word);
  // Of leading or trailing zeros; 32 for zero.
  Operand count_zeros(Operand word, bool leading);
  Operand count_zeros(Pair pair, bool leading);

  // And, Or or Xor.
  Operand combine(ir::Opcode op, Operand a, Operand b);
  // Sets SCC if the condition holds in the active lanes, which must agree on it.
  Instruction test(Operand condition);

 private:
  Operand fold(ir::Opcode op, Operand a, Operand b);
  Operand mask_of(const Instruction& test);
  Pair carry_chain(bool subtract, Pair a, Pair b);
  Pair shift(ir::Opcode op, Pair a, Operand by);
  Operand divide_by_constant(Operand a, uint32_t divisor);
  std::array<Operand, 2> divide_unsigned(Operand a, Operand b);
  std::array<Pair, 2> divide_unsigned(Pair a, Pair b);

  Emitter& e_;
  // The masks that the scalar ALU made, which are all ones or zero, and how to put each in SCC.
  std::map<int, Instruction> scalar_tests_;
};

}  // namespace rocke::machine
