// Elementary functions of f32 values or vectors, built on the hardware's approximations. The
// hardware takes subnormal arguments and results for zero, and these functions keep them.
#pragma once

#include "ir/builder.h"

namespace rocke::ir {

// Applies an op that takes a scalar to each element.
Value each(Opcode op, Value x);

Value magnitude(Value x);
Value is_finite(Value x);
inline Value is_nan(Value x) { return x.builder->op(Opcode::FcmpNe, {x, x}); }
// Whether an f32 is infinite or NaN.
Value is_not_finite(Value x);

// Within about 2 units in the last place.
Value exp2(Value x);
Value rsqrt(Value x);
// Within about 2 + |x| units in the last place.
Value exp(Value x);
// These are within 1e-6 times max(|result|, 1); sin and cos for |x| up to 1e5.
Value log(Value x);
Value log2(Value x);
Value sin(Value x);
Value cos(Value x);
Value tanh(Value x);
Value erf(Value x);
Value sigmoid(Value x);

// x / (1 + 2^power), also where that power of two is beyond the range of f32.
Value logistic(Value x, Value power);

// As exp in half the instructions, but a subnormal result is zero.
Value exp_ftz(Value x);

// The chance that a standard normal variable exceeds |x|, within 2e-7.
Value normal_tail(Value x);

// The power of two that takes |x| into [1, 2), or the nearest one from 2^-126 to 2^126.
Value inverse_power_of_two(Value x);

}  // namespace rocke::ir
