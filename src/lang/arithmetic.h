// Python's arithmetic where no single op of the IR has its meaning.
#pragma once

#include "ir/arithmetic.h"

namespace rocke::lang {

// a // b or a % b of integers, by Div or Mod. As in NumPy, both are 0 where b is.
ir::Value rounded_down(ir::Opcode op, ir::Value a, ir::Value b);
// a << b or a >> b, by Shl or Ashr. A count past the width shifts every bit out.
ir::Value shifted(ir::Opcode op, ir::Value a, ir::Value b);

// a // b and a % b of floats. The remainder is exact.
ir::Value floored_quotient(ir::Value a, ir::Value b);
ir::Value floored_remainder(ir::Value a, ir::Value b);

// By squaring, so it is exact wherever `dtype` holds the result.
ir::Value whole_power(double base, ir::Value exponent, DType dtype);

}  // namespace rocke::lang
