// Conversions to and from the floats that have no arithmetic: TF32 and the 8-bit formats.
// They work on every target, by its own instructions where it has them.
#pragma once

#include "ir/builder.h"

namespace rocke::ir {

// A float format of at most 8 bits.
struct Minifloat {
  enum class Specials : uint8_t {
    None,
    Ieee,          // the top exponent holds infinities and NaNs
    AllOnes,       // only the largest magnitude is NaN
    NegativeZero,  // the one NaN is where -0 would be
  };
  int exponent_bits, fraction_bits, bias;
  Specials specials;

  int largest_code() const;
  double largest() const;
};

Minifloat minifloat(DType type);

// f32 from codes in the low bits of i32s, exactly.
Value decode(Value codes, const Minifloat& format);
// The reverse, to nearest even, as i8. What is too large becomes infinity, else NaN, else the
// largest; or if it `saturates`, always the largest.
Value encode(Value x, const Minifloat& format, bool saturates = false);

// TF32 or an 8-bit float as f32, and the reverse. convert() calls these.
Value widen(Value narrow);
Value narrow(Value x, DType to);

// As convert from f32, but what is beyond the range of `to` becomes its nearest end, and an integer
// is rounded to nearest even. NaN stays NaN in a float, and is 0 in an integer.
Value saturate(Value x, DType to);

}  // namespace rocke::ir
