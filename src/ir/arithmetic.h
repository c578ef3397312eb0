// Operators on values, so that index arithmetic reads as arithmetic.
//
// A C++ number takes the type of the value beside it. On integers `/`, `%` and `>>` are unsigned,
// since they act on indices; comparisons, min and max are signed.
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <span>

#include "ir/builder.h"

namespace rocke::ir {

// A value or a C++ number. It is passed in two registers, which a variant would not be: builders
// make so many that this saves a sixth of their code.
class Term {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Term(Value value) : tag_(value.builder), bits_(value.id) {}
  Term(int number) : Term(int64_t{number}) {}
  Term(int64_t number) : tag_(&marks_[0]), bits_(number) {}
  Term(double number) : tag_(&marks_[1]), bits_(std::bit_cast<int64_t>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  Value value() const;  // empty for a number
  std::optional<int64_t> integer() const;
  // The value, or a constant of `other`'s type.
  Value like(Value other) const;

 private:
  static inline std::array<char, 2> marks_;  // their addresses stand for an integer and a real
  void* tag_;                                // one of those, or a value's builder
  int64_t bits_;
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
