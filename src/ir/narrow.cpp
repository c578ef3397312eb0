#include "ir/narrow.h"

#include <algorithm>
#include <array>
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

// `convert` takes two elements and gives two.
Value in_pairs(Value from, const std::function<Value(Value)>& convert) {
  const int count = from.type().count;
  const int width = count % 2 == 0 ? 2 : 1;
  std::vector<Value> parts;
  for (int i = 0; i < count; i += width) {
    const Value pair = splat(slice(from, i, width), 2 / width);
    parts.push_back(slice(convert(pair), 0, width));
  }
  return pack(parts);
}

Value by_hardware(Opcode op, Value from, DType to) {
  return in_pairs(
      from, [&](Value pair) { return from.builder->op(op, {pair}, {}, Type::vector(to, 2)); });
}

// Bytes 1 and 3 of a word as f32, for OCP's formats. An e5m2 is the upper byte of an f16. An e4m3
// that is moved down a bit from there is an f16 256 times too small, also where it is subnormal:
//
//   s eeee mmm ........   ->   s 0 eeee mmm 0000000
Value through_f16(Value both, DType type) {
  const auto as_f32 = [](Value word) {
    return convert(bitcast(word, Type::vector(DType::F16, 2)), DType::F32);
  };
  if (type == DType::BF8E5M2) return as_f32(both & int64_t{0xFF00FF00});
  const Value halves = bitcast(both, Type::vector(DType::I16, 2));
  const Value moved =
      bitcast(both.builder->op(Opcode::Ashr, {halves, Term(1).like(halves)}), DType::I32) &
      int64_t{0xBF80BF80};
  // Only NaN, which is all ones, carries into the free bit, and that makes it an f16's NaN.
  return fma(as_f32(((moved + 0x00800080) & 0x40004000) | moved), 256.0, -0.0);
}

Value widen_pair(Value pair) {
  const DType type = pair.type().element;
  if (converts_in_hardware(*pair.builder, type))
    return by_hardware(Opcode::Fp8ToF32, pair, DType::F32);
  const Value low = slice(as(pair, DType::I8), 0), high = slice(as(pair, DType::I8), 1);
  return through_f16(bitcast(pack(std::array{low, low, high, high}), DType::I32), type);
}

// Four at once, since LLVM gives each element of a vector of bytes a register.
std::array<Value, 4> widen_word(Value word, DType type) {
  if (converts_in_hardware(*word.builder, type)) {
    const auto half = [&](Value bits) {
      return widen_pair(bitcast(convert(bits, DType::I16), Type::vector(type, 2)));
    };
    const Value low = half(word), high = half(word >> 16);
    return {slice(low, 0), slice(low, 1), slice(high, 0), slice(high, 1)};
  }
  const Value even = through_f16(word << 8, type), odd = through_f16(word, type);
  return {slice(even, 0), slice(odd, 0), slice(even, 1), slice(odd, 1)};
}

// Two f32 as e4m3. The hardware rounds only what is in range, and NaN is one code past its end.
Value e4m3_by_hardware(Value pair) {
  Builder& b = *pair.builder;
  const Value size = magnitude(pair), fits = size <= 464.0;
  const Value clamped = b.op(Opcode::Copysign, {min(size, 448.0), pair});
  const Value codes = by_hardware(Opcode::F32ToFp8, clamped, DType::FP8E4M3);
  const Value beyond =
      select(slice(fits, 0), b.integer(0), 1) | select(slice(fits, 1), b.integer(0), 256);
  return bitcast(bitcast(codes, DType::I16) | convert(beyond, DType::I16), codes.type());
}

// The f32 that a code would stand for if the format had no specials, as its bits.
int bits_of_code(const Minifloat& format, int code) {
  return (code + ((127 - format.bias) << format.fraction_bits)) << (23 - format.fraction_bits);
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

Value encode(Value x, const Minifloat& format, bool saturates) {
  const int fraction = format.fraction_bits, sign_bit = format.exponent_bits + fraction;
  const int past = format.largest_code() + (format.specials == Specials::None ? 0 : 1);
  const int most = saturates ? format.largest_code() : past;
  const int nan = format.specials == Specials::Ieee ? past | 1 << (fraction - 1) : past;
  const Value bits = as(x, DType::I32);
  Value size = min(bits & INT32_MAX, bits_of_code(format, most));
  if (nan != most) size = select(is_nan(x), bits_of_code(format, nan), size);
  // Added to a float whose last place is the format's there, a number is rounded for us. That
  // float's low bits count the codes of the smaller exponents, so those of the sum are the code.
  const int least = 128 - format.bias;
  const Value exponent = max(size >> 23, least);
  const Value rounder =
      (exponent << fraction) + ((exponent << 23) + (((23 - fraction) << 23) - (least << fraction)));
  const Value code = as(as(size, DType::F32) + as(rounder, DType::F32), DType::I32);
  const Value with_sign = (bits >> (31 - sign_bit) & 1 << sign_bit) | code;
  return convert(format.specials == Specials::NegativeZero
                     ? select(equal(code & 255, 0), 0, with_sign)
                     : with_sign,
                 DType::I8);
}

Value widen(Value narrow) {
  Builder& b = *narrow.builder;
  const Type type = narrow.type();
  if (type.element == DType::TF32) return as(as(narrow, DType::I32) & -8192, DType::F32);
  if (converts_in_hardware(b, type.element) || type.element == DType::FP8E4M3 ||
      type.element == DType::BF8E5M2) {
    if (type.count % 4 != 0) return in_pairs(narrow, widen_pair);
    const Value words = bitcast(narrow, Type::vector(DType::I32, type.count / 4));
    std::vector<Value> all;
    for (int i = 0; i < type.count / 4; ++i)
      std::ranges::copy(widen_word(slice(words, i), type.element), std::back_inserter(all));
    return pack(all);
  }
  const Value codes =
      b.op(Opcode::Zext, {as(narrow, DType::I8)}, {}, type.with_element(DType::I32));
  return decode(codes, minifloat(type.element));
}

Value narrow(Value x, DType to) {
  if (to == DType::FP8E4M3 && converts_in_hardware(*x.builder, to))
    return in_pairs(x, e4m3_by_hardware);
  if (to != DType::TF32) return as(encode(x, minifloat(to)), to);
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
  if (bits(to) == 8 && !converts_in_hardware(*x.builder, to))
    return as(encode(x, minifloat(to), true), to);
  // PTX's only conversion is one that saturates.
  if (bits(to) == 8 && x.builder->target()->has(Feature::Ptx))
    return by_hardware(Opcode::F32ToFp8, x, to);
  const double largest = bits(to) == 8      ? minifloat(to).largest()
                         : to == DType::F16 ? 65504
                                            : std::ldexp(255.0, 120);
  const Value clamped = select(is_nan(x), x, min(max(x, -largest), largest));
  return bits(to) == 8 ? by_hardware(Opcode::F32ToFp8, clamped, to) : convert(clamped, to);
}

}  // namespace rocke::ir
