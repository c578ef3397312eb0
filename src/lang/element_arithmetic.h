// Arithmetic on elements that no single op of the IR does, or does well.
#pragma once

#include "ir/arithmetic.h"

namespace rocke::lang {

// a // b or a % b of integers: signed by Div or Mod, unsigned by Udiv or Umod. As in NumPy, both
// are 0 where b is.
ir::Value rounded_down(ir::Opcode op, ir::Value a, ir::Value b);
// The same by Div or Mod in fewer steps, for a b that is above 0.
ir::Value rounded_down_by_positive(ir::Opcode op, ir::Value a, ir::Value b);
// a << b or a >> b, by Shl, Lshr or Ashr. A count past the width shifts every bit out.
ir::Value shifted(ir::Opcode op, ir::Value a, ir::Value b);

// a / b of f32, where many a share their b and so its reciprocal. It is correctly rounded unless
// the quotient is below 2^-100.
ir::Value quotient_by_reciprocal(ir::Value a, ir::Value b);
// a // b and a % b of floats. The remainder is exact.
ir::Value floored_quotient(ir::Value a, ir::Value b);
ir::Value floored_remainder(ir::Value a, ir::Value b);

// By squaring, so it is exact wherever `dtype` holds the result.
ir::Value whole_power(double base, ir::Value exponent, DType dtype);

// As ir::convert, but either type may be unsigned.
ir::Value convert_from(DType from, ir::Value x, DType to);

}  // namespace rocke::lang
