// Elementary functions of f32 values or vectors, built on the hardware's approximations.
// Subnormal arguments and results may count as zero.
#pragma once

#include "ir/builder.h"

namespace rocke::ir {

// Applies an op that takes a scalar to each element.
Value each(Opcode op, Value x);

// Within about 2 + |x| units in the last place.
Value exp(Value x);
// These are within 1e-6 times max(|result|, 1); sin and cos for |x| up to 1e5.
Value log(Value x);
Value sin(Value x);
Value cos(Value x);
Value tanh(Value x);
Value erf(Value x);
Value sigmoid(Value x);

// The chance that a standard normal variable exceeds |x|, within 2e-7.
Value normal_tail(Value x);

}  // namespace rocke::ir
