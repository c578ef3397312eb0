#include "kernels/gemm/code_pairs.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int64_t kBothHalves = 0x10001;

Value moved_up(Value word, int bits) { return bits >= 0 ? word << bits : word >> -bits; }
int fraction_bits(DType half) { return half == DType::F16 ? 10 : 7; }

}  // namespace

Widened from_bytes(Value word, DType format) {
  return {convert(bitcast(word, ir::Type::vector(format, 4)), DType::F32)};
}

Widened from_nibbles(Value word, DType format) {
  Builder& b = *word.builder;
  const Target& target = *b.target();
  if (format == DType::FP4E2M1) {
    // e5m2 holds every such number.
    const Value sizes = b.op(Opcode::PermuteBytes,
                             {b.integer(0x3E3C3800), b.integer(0x46444240), word & 0x07070707});
    return from_bytes(sizes | (word << 4 & int64_t{0x80808080}), DType::BF8E5M2);
  }
  const double bias = format == DType::I4 ? 8 : 0;
  word = (word ^ (format == DType::I4 ? 0x08080808 : 0)) & 0x0F0F0F0F;
  // The first 16 codes of e4m3 are evenly spaced, and one instruction widens two.
  if (target.has(Feature::OcpFp8) || target.has(Feature::FnuzFp8)) {
    const auto half = [&](int which) {
      return b.op(ir::opcode("e4m3_half_to_f32"), {word}, {which});
    };
    return {ir::pack(std::array{half(0), half(1)}), target.has(Feature::OcpFp8) ? 0x1p9 : 0x1p10,
            bias};
  }
  return {from_bytes(word, DType::I8).values, 1, bias};
}

CodePairs::CodePairs(Builder& builder, const GemmMatrix& format, DType to)
    : b_(builder),
      format_(format),
      to_(to),
      type_(ir::Type::vector(to, 2)),
      arithmetic_(has_arithmetic(to, *builder.target())),
      unknown_zero_(builder.integer(0)) {
  // ptxas makes one instruction of a mask and a pattern only if it does not know one of them.
  if (b_.target()->has(Feature::Ptx))
    unknown_zero_ = b_.op(Opcode::Opaque, {b_.op(Opcode::GridDimX)}) >> 31;
  // Compilers that know this mask make a selection for each code.
  if (format.dtype == DType::FP4E2M1 && arithmetic_ && !b_.target()->has(Feature::MfmaScaled))
    sign_bits_ =
        b_.op(Opcode::Opaque, {unknown_zero_ | (to == DType::F16 ? 0x8080 : 0x8800) * kBothHalves});
}

bool CodePairs::has_arithmetic(DType to, const Target& target) {
  return to == DType::F16 || target.has(Feature::PackedBf16);
}

bool CodePairs::converts_with_scale(const GemmMatrix& format, DType stored, const Target& target) {
  return format.dtype == DType::FP4E2M1 && stored == DType::E8M0 && target.has(Feature::MfmaScaled);
}

std::array<int, 8> CodePairs::order() const {
  const bool fp4 = format_.dtype == DType::FP4E2M1;
  if (format_.dtype == DType::I8 && arithmetic_) return {0, 2, 1, 3, 4, 6, 5, 7};
  if (!format_.packed || (fp4 && b_.target()->has(Feature::MfmaScaled)))
    return {0, 1, 2, 3, 4, 5, 6, 7};
  if (fp4 && !arithmetic_) return {0, 2, 4, 6, 1, 3, 5, 7};
  return {0, 4, 1, 5, 2, 6, 3, 7};
}

// The code that stands for zero, once a sign bit is flipped.
int CodePairs::middle_code() const {
  return format_.nested == Nested::Q6K ? 32 : format_.dtype == DType::I4 ? 8 : 0;
}

// float16 has room for a code in either of two places, which spares every other shift.
int CodePairs::place_of(int pair) const { return to_ == DType::F16 ? pair % 2 * 4 : 0; }

// An integer from bit `at` of the fraction of a power of two, whose place there is 1, is added to
// it.
Value CodePairs::integers_at(Run run, int pair, int at) const {
  const int exponent = fraction_bits(to_) - at + (to_ == DType::F16 ? 15 : 127);
  const int pattern = exponent << fraction_bits(to_) | (format_.dtype == DType::I4 ? 8 << at : 0);
  const Value low = moved_up(slice(run[0], pair / 4), at - pair % 4 * 4) & (15 << at) * kBothHalves;
  Value bits = low ^ (unknown_zero_ | pattern * kBothHalves);
  if (format_.nested == Nested::Q6K)
    bits = bits |
           (moved_up(slice(run[1], pair / 8), at + 4 - pair % 8 * 2) & (0x30 << at) * kBothHalves);
  return bitcast(bits, type_);
}

// With its sign at the top and its exponent at the bottom of the type's, a code is too small by a
// power of two, also where it is subnormal.
Value CodePairs::shrunk_floats(Value word, int pair) const {
  // One selection moves the signs away from the other bits of two codes, which lie `apart`.
  const int apart = to_ == DType::F16 ? 2 : 1, upper = pair | apart;
  const Value sizes = moved_up(word, fraction_bits(to_) - 1 - 4 * upper);
  const Value signs = word << (12 - 4 * upper);
  const Value two = ((sizes ^ signs) & sign_bits_) ^ sizes;
  const int kept = 0x8000 | 7 << (fraction_bits(to_) - 1);
  return bitcast(two << 4 * (upper - pair) & kept * kBothHalves, type_);
}

Value CodePairs::floats(Value word, int pair) const {
  if (b_.target()->has(Feature::MfmaScaled))
    return b_.op(Opcode::Fp4ToHalf, {word, b_.real(1)}, {pair}, type_);
  if (!arithmetic_) {
    const auto looked_up = [&](ir::Term low, ir::Term high, ir::Term which) {
      return b_.op(Opcode::PermuteBytes, {low.like(word), high.like(word), which.like(word)});
    };
    // The two bytes of each magnitude's bfloat16, for four codes at once.
    const Value sizes = word >> pair / 2 * 4 & 0x07070707;
    const Value signs = word << (4 - pair / 2 * 4) & int64_t{0x80808080};
    const Value low = looked_up(int64_t{0xC0800000}, int64_t{0xC0804000}, sizes);
    const Value high = looked_up(0x3F3F3F00, 0x40404040, sizes) | signs;
    return bitcast(looked_up(low, high, pair % 2 == 0 ? 0x05010400 : 0x07030602), type_);
  }
  return shrunk_floats(word, pair) * (to_ == DType::F16 ? 0x1p14 : 0x1p126);
}

Value CodePairs::bytes(Value word, int pair) const {
  const auto under = [&](int mask, int pattern) {
    return bitcast(
        (word >> 8 * pair & mask * kBothHalves) ^ (unknown_zero_ | pattern * kBothHalves), type_);
  };
  // bfloat16 has room for seven bits. The eighth turns the 128 that is subtracted into 256.
  return to_ == DType::F16 ? under(0xFF, 0x6480) - 1152.0
                           : under(0x7F, 0x4300) - under(0x80, 0x4300);
}

// Elements of 8 bits, or integers of 4, less any zero point.
Value CodePairs::through_f32(Run run, int pair, Value zero) const {
  const DType type = format_.dtype;
  auto [four, unit, bias] = format_.packed
                                ? from_nibbles(slice(run[0], pair / 4) >> pair % 2 * 4, type)
                                : from_bytes(slice(run[0], pair / 2), storage_type(type));
  if (zero || format_.packed)
    four = fma(four, splat(b_.real(unit), 4), splat(zero ? zero * -1.0 - bias : b_.real(-bias), 4));
  const int first = format_.packed ? pair % 4 / 2 : pair % 2 * 2;
  const Value two = format_.packed
                        ? ir::pack(std::array{slice(four, first), slice(four, first + 2)})
                        : slice(four, first, 2);
  return b_.target()->has(Feature::PackedConversions) ? convert(two, to_) : exactly(two, to_);
}

Value CodePairs::exact(Run run, int pair) const {
  if (is_integer(format_.dtype) ? !arithmetic_ : !format_.packed) return through_f32(run, pair, {});
  if (!format_.packed) return bytes(slice(run[0], pair / 2), pair % 2);
  if (!is_integer(format_.dtype)) return floats(slice(run[0], pair / 4), pair % 4);
  const int at = place_of(pair);
  return integers_at(run, pair, at) - (std::ldexp(1.0, fraction_bits(to_) - at) + middle_code());
}

// At the top of the fraction the power is least, so that sums lose only a bit or two to it.
Value CodePairs::biased(Run run, int pair) const {
  return integers_at(run, pair, fraction_bits(to_) - integer_bits());
}

Value CodePairs::both(Value number) const { return convert(splat(number, 2), to_); }

// NaN for a scale that leaves the least weights with too few bits.
Value CodePairs::checked(Value scale, DType stored) const {
  const bool flushes = b_.target()->has(Feature::FlushesSubnormalFactors);
  const bool whole = is_integer(format_.dtype);
  if (format_.nested != Nested::None) stored = DType::F16;
  if (to_ == DType::BF16 && (stored == DType::F16 || is_fp8(stored))) return scale;
  if (!flushes && ((whole && stored == to_) || (stored == DType::E8M0 && to_ == DType::BF16)))
    return scale;
  const Value least = magnitude(whole ? scale : scale * 0.5);
  Value lost = (least < (to_ == DType::F16 ? 0x1p-14 : FLT_MIN)) & (least > 0.0);
  if (!flushes) lost = lost & (equal(convert(convert(least, to_), DType::F32), least) ^ 1);
  return select(lost, double{NAN}, scale);
}

PairFactors CodePairs::pair_factors(WeightFactors factors, DType stored) const {
  auto& [scale, zero, offset] = factors;
  PairFactors made;
  if (!arithmetic_ && !scale) return {.less = {zero}};
  if (offset) {
    // Around the middle code the offset is small, and so is the error of rounding it.
    zero = b_.real(8);
    made.middle = both(fma(scale, 8.0, offset * -1.0));
  }
  for (int pair = 0; zero && pair < 2; ++pair) {
    const double bias =
        format_.packed ? std::ldexp(1.0, fraction_bits(to_) - place_of(pair)) + middle_code() : 0;
    // bfloat16 lacks the odd numbers past 256.
    made.less.at(pair) =
        both(to_ == DType::F16 ? zero + bias : select(zero > 256 - bias, double{NAN}, zero + bias));
  }
  if (!scale) return made;
  scale = checked(scale, stored);
  if (converts_with_scale(format_, stored, *b_.target())) return {.power = scale};
  made.high = both(scale);
  if (format_.nested != Nested::None || !(stored == to_ || stored == DType::E8M0 || is_fp8(stored)))
    made.low = both(scale - convert(slice(made.high, 0), DType::F32));
  return made;
}

PairFactors CodePairs::small_scale(Value code) const {
  return {.high = bitcast(code * (kBothHalves << 7) + (126 << 7) * kBothHalves, type_),
          .small = true};
}

Value CodePairs::weights(Run run, int pair, const PairFactors& factors) const {
  const auto& [less, high, low, middle, small, power] = factors;
  if (small) return shrunk_floats(slice(run[0], pair / 4), pair % 4) * high;
  if (power) return b_.op(Opcode::Fp4ToHalf, {slice(run[0], pair / 4), power}, {pair % 4}, type_);
  if (!arithmetic_) return through_f32(run, pair, less[0]);
  Value x = less[0] && format_.packed ? integers_at(run, pair, place_of(pair)) : exact(run, pair);
  if (less[0]) x = x - less.at(pair % 2);
  if (!high) return x;
  return low ? fma(x, high, middle ? fma(x, low, middle) : x * low) : x * high;
}

}  // namespace rocke
