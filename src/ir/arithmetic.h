// Operators on values, so that index arithmetic reads as arithmetic.
//
// A C++ number takes the type of the value beside it. On integers `/`, `%` and `>>` are unsigned,
// since they act on indices; comparisons, min and max are signed.
#pragma once

#include <span>
#include <variant>

#include "ir/builder.h"

namespace rocke::ir {

// A value or a C++ number.
struct Term {
  // NOLINTBEGIN(google-explicit-constructor)
  Term(Value value) : held(value) {}
  Term(int number) : held(int64_t{number}) {}
  Term(int64_t number) : held(number) {}
  Term(double number) : held(number) {}
  // NOLINTEND(google-explicit-constructor)

  // The value, or a constant of `other`'s type.
  Value like(Value other) const;

  std::variant<Value, int64_t, double> held;
};

Value operator+(Term a, Term b);
Value operator-(Term a, Term b);
Value operator*(Term a, Term b);
Value operator/(Term a, Term b);
Value operator%(Term a, Term b);
Value operator&(Term a, Term b);
Value operator|(Term a, Term b);
Value operator^(Term a, Term b);
Value operator<<(Term a, Term b);
Value operator>>(Term a, Term b);
Value operator<(Term a, Term b);
Value operator<=(Term a, Term b);
inline Value operator>(Term a, Term b) { return b < a; }
inline Value operator>=(Term a, Term b) { return b <= a; }
Value equal(Term a, Term b);
Value min(Term a, Term b);
Value max(Term a, Term b);
Value select(Value condition, Term a, Term b);
Value fma(Value a, Term b, Term c);
// Of an index, with no overflow up to the largest i32.
inline Value ceil_div(Value a, int b) { return (a + (b - 1)) / b; }

// The same number as another element type. Integers are signed, but an i1 is 0 or 1.
Value convert(Value value, DType to);
Value bitcast(Value value, Type to);
// `pointer` moved by `bytes`.
Value advance(Value pointer, Term bytes);
// Reads the one element that a pointer names.
Value element_at(Value pointer);
// A value that is the same in every lane, marked so for the code generator.
Value uniform(Value value);
// A value of whole words, computed here and not where it is first used. Each passes through `pin`.
Value pinned(Value value, Opcode pin = Opcode::Opaque);

// Elements [first, first + count) of a vector. One element is a scalar.
Value slice(Value vector, int first, int count = 1);
// Values of one type, end to end.
Value pack(std::span<const Value> parts);
Value splat(Value scalar, int count);

}  // namespace rocke::ir
