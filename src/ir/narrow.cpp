#include "ir/narrow.h"

#include <cmath>

#include "ir/math.h"
#include "support/error.h"

namespace rocke::ir {
namespace {

using Specials = Minifloat::Specials;

Value as(Value value, DType element) { return bitcast(value, value.type().with_element(element)); }

// The low `dropped` bits of `bits` rounded away, to nearest even.
Value rounded(Value bits, int dropped) {
  return (bits + (bits >> dropped & 1) + ((1 << (dropped - 1)) - 1)) >> dropped;
}

bool converts_in_hardware(const Builder& b, DType type) {
  const Target* target = b.target();
  if (!target || bits(type) != 8) return false;
  if (minifloat(type).specials == Specials::NegativeZero) return target->has(Feature::FnuzFp8);
  return target->has(Feature::OcpFp8) || target->has(Feature::Ptx);
}

Value in_pairs(Opcode op, Value from, DType to) {
  const int count = from.type().count;
  const int width = count % 2 == 0 ? 2 : 1;
  std::vector<Value> parts;
  for (int i = 0; i < count; i += width) {
    const Value pair = splat(slice(from, i, width), 2 / width);
    parts.push_back(slice(from.builder->op(op, {pair}, {}, Type::vector(to, 2)), 0, width));
  }
  return pack(parts);
}

}  // namespace

int Minifloat::largest_code() const {
  const int all = (1 << (exponent_bits + fraction_bits)) - 1;
  if (specials == Specials::Ieee) return all - (1 << fraction_bits);
  return specials == Specials::AllOnes ? all - 1 : all;
}

double Minifloat::largest() const {
  const int one = 1 << fraction_bits;
  return std::ldexp(one + largest_code() % one, largest_code() / one - bias - fraction_bits);
}

Minifloat minifloat(DType type) {
  switch (type) {
    case DType::FP8E4M3: return {4, 3, 7, Specials::AllOnes};
    case DType::BF8E5M2: return {5, 2, 15, Specials::Ieee};
    case DType::FP8E4M3FNUZ: return {4, 3, 8, Specials::NegativeZero};
    case DType::BF8E5M2FNUZ: return {5, 2, 16, Specials::NegativeZero};
    case DType::FP6E2M3: return {2, 3, 1, Specials::None};
    case DType::FP6E3M2: return {3, 2, 3, Specials::None};
    case DType::FP4E2M1: return {2, 1, 1, Specials::None};
    default: fail<TypeError>("{} is not a signed float of at most 8 bits.", name(type));
  }
}

Value decode(Value codes, const Minifloat& format) {
  const int sign_bit = format.exponent_bits + format.fraction_bits;
  const Value magnitude = codes & ((1 << sign_bit) - 1);
  Value bits = magnitude << (23 - format.fraction_bits) | codes >> sign_bit << 31;
  if (format.specials == Specials::NegativeZero)
    bits = select(equal(codes, 1 << sign_bit), 0x7FC00000, bits);
  else if (format.specials != Specials::None)
    bits = select(magnitude > format.largest_code(), bits | 0x7F800000, bits);
  // The fields are in place with the wrong bias, so one product also makes subnormals normal.
  return as(bits, DType::F32) * std::ldexp(1.0, 127 - format.bias);
}

Value encode(Value x, const Minifloat& format) {
  const int sign_bit = format.exponent_bits + format.fraction_bits;
  const int dropped = 23 - format.fraction_bits;
  const Value bits = as(x, DType::I32);
  const Value magnitude = bits & INT32_MAX;
  const Value normal = rounded(magnitude, dropped) - ((127 - format.bias) << format.fraction_bits);
  // Added to a float whose last place is the smallest subnormal, a number is rounded for us.
  const int exponent = 1 - format.bias + dropped;
  const Value sum = as(magnitude, DType::F32) + std::ldexp(1.0, exponent);
  const Value subnormal = as(sum, DType::I32) - ((127 + exponent) << 23);
  Value code = select(magnitude < ((128 - format.bias) << 23), subnormal, normal);
  code = min(code, format.largest_code() + (format.specials == Specials::None ? 0 : 1));
  if (format.specials == Specials::Ieee)
    code = select(is_nan(x), code | 1 << (format.fraction_bits - 1), code);
  const Value with_sign = code | bits >> 31 << sign_bit;
  return format.specials == Specials::NegativeZero ? select(equal(code, 0), 0, with_sign)
                                                   : with_sign;
}

Value widen(Value narrow) {
  Builder& b = *narrow.builder;
  const Type type = narrow.type();
  if (type.element == DType::TF32) return as(as(narrow, DType::I32) & -8192, DType::F32);
  if (converts_in_hardware(b, type.element)) return in_pairs(Opcode::Fp8ToF32, narrow, DType::F32);
  const Value codes =
      b.op(Opcode::Zext, {as(narrow, DType::I8)}, {}, type.with_element(DType::I32));
  return decode(codes, minifloat(type.element));
}

Value narrow(Value x, DType to) {
  if (to != DType::TF32) return as(convert(encode(x, minifloat(to)), DType::I8), to);
  return as(select(is_nan(x), 0x7FC00000, rounded(as(x, DType::I32), 13) << 13), to);
}

Value saturate(Value x, DType to) {
  x = convert(x, DType::F32);
  if (is_integer(to)) {
    if (to == DType::I1) return convert(x, to);
    const double end = std::ldexp(1.0, bits(to) - 1);
    const Value whole = select(is_nan(x), 0.0, max(x.builder->op(Opcode::Rint, {x}), -end));
    if (bits(to) < 24) return convert(min(whole, end - 1), to);
    return select(whole < end, convert(whole, to), INT64_MAX >> (64 - bits(to)));
  }
  if (bits(to) > 16) return convert(x, to);
  const double largest = bits(to) == 8      ? minifloat(to).largest()
                         : to == DType::F16 ? 65504
                                            : std::ldexp(255.0, 120);
  const Value clamped = select(is_nan(x), x, min(max(x, -largest), largest));
  if (converts_in_hardware(*x.builder, to)) return in_pairs(Opcode::F32ToFp8, clamped, to);
  return convert(clamped, to);
}

}  // namespace rocke::ir
