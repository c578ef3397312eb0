// Python's operators on constants, run-time values and tiles.
//
// A Python number takes the type of what it meets. Otherwise the narrower operand is widened, and
// an integer that meets a float becomes that float. `//` and `%` round down, as in Python.
#pragma once

#include "ir/arithmetic.h"
#include "lang/tiles.h"

namespace rocke::lang {

// Python's arithmetic where no single op of the IR has its meaning.
//
// a // b or a % b of integers, by Div or Mod. As in NumPy, both are 0 where b is.
ir::Value rounded_down(ir::Opcode op, ir::Value a, ir::Value b);
// a << b or a >> b, by Shl or Ashr. A count past the width shifts every bit out.
ir::Value shifted(ir::Opcode op, ir::Value a, ir::Value b);

// a // b and a % b of floats. The remainder is exact.
ir::Value floored_quotient(ir::Value a, ir::Value b);
ir::Value floored_remainder(ir::Value a, ir::Value b);

// By squaring, so it is exact wherever `dtype` holds the result.
ir::Value whole_power(double base, ir::Value exponent, DType dtype);

// `op` is Python's symbol, or "min" or "max".
Object binary(Context& context, std::string_view op, const Object& a, const Object& b);
Object unary(Context& context, std::string_view op, const Object& x);
Object choose(Context& context, const Object& condition, const Object& a, const Object& b);

// The element type of a number, value or tile; that of a Python number is what it has on its own.
DType dtype_of(const Object& object, std::string_view what);
DType common_dtype(const Objects& operands, std::string_view what);
// A run-time value or tile of that element type.
Object converted(Context& context, const Object& object, DType to);
// As converted, but a float does not become an integer unasked.
Object assignable(Context& context, const Object& object, DType to);

// One integer, as an i32 unless it is an i64.
Dynamic to_index(Context& context, const Object& object, std::string_view what);
// Refuses a run-time truth value as an index into memory: NumPy would take it as a mask.
void refuse_mask(const Object& index);
Value to_condition(Context& context, const Object& object);

int multiple_of(int64_t constant);

}  // namespace rocke::lang
