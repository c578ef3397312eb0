// Python's operators on constants, run-time values and tiles.
//
// A Python number takes the type of what it meets. Otherwise the narrower operand is widened, and
// an integer that meets a float becomes that float. Signed and unsigned meet in a signed type that
// holds both. `//` and `%` round down, as in Python.
#pragma once

#include "ir/arithmetic.h"
#include "lang/tiles.h"

namespace rocke::lang {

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

// One integer, as an i32 if that holds its type, else as an i64.
Dynamic to_index(Context& context, const Object& object, std::string_view what);
// Refuses a run-time truth value as an index into memory: NumPy would take it as a mask.
void refuse_mask(const Object& index);
Value to_condition(Context& context, const Object& object);

int multiple_of(int64_t constant);

}  // namespace rocke::lang
