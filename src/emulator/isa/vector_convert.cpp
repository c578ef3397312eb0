// Rows of the vector ALU: conversions.
#include <algorithm>
#include <cmath>
#include <limits>

#include "emulator/isa/vector_rows.h"

namespace rocke::emu {
namespace {

// Truncates and saturates. NaN gives zero.
template <class T>
T to_integer(double value) {
  using Limits = std::numeric_limits<T>;
  return std::isnan(value)
             ? 0
             : static_cast<T>(std::clamp<double>(value, Limits::min(), Limits::max()));
}

u32 pack_halves(u32 low, u32 high) { return (low & 0xffff) | high << 16; }
u32 pack(const FloatFormat& format, double low, double high,
         Rounding rounding = Rounding::NearestEven) {
  return encode_float(low, format, rounding) | encode_float(high, format, rounding)
                                                   << format.bits();
}
u64 pack_f32(double low, double high) {
  return as_bits(static_cast<float>(low)) | u64{as_bits(static_cast<float>(high))} << 32;
}

Rounding overflow_rule(Mode mode) {
  return mode.bits & kModeSaturate ? Rounding::Saturate : Rounding::NearestEven;
}

// Two f16, flushed if MODE says so.
u32 pack_f16(double low, double high, Rounding rounding, Mode mode) {
  u32 pair = pack(kF16, low, high, rounding);
  for (const int shift : {0, 16})
    if ((mode.bits >> 7 & 1) == 0 && (pair >> shift & 0x7c00) == 0) pair &= ~(0x3ffU << shift);
  return pair;
}

// The flags of a scaled conversion from T. Those from f32 flush their operands if MODE says so.
template <class T>
constexpr u8 kScaledFrom =
    std::is_same_v<T, float>                               ? 0
    : std::is_same_v<T, F16> || std::is_same_v<T, F16Pair> ? kIgnoresMode | kKeepsHalfSubnormals
                                                           : kIgnoresMode;

u32 stochastic(double value, u32 random, const FloatFormat& format, Mode mode) {
  return encode_float(round_stochastically(value, random, format), format, overflow_rule(mode));
}

// A fraction of the integer's largest value.
template <class T>
T normalized(double value) {
  constexpr double kLargest = std::numeric_limits<T>::max();
  return to_integer<T>(std::nearbyint(std::max(value, -1.0) * kLargest));
}

// gfx950's scaled conversions use only the exponent of their scale.
double power(float scale) { return decode_scale(as_bits(scale) >> 23); }

void add_wide(VectorTable& t) {
  t.add("cvt_f32_i32", [](i32 a) { return static_cast<float>(a); });
  t.add("cvt_f32_u32", [](u32 a) { return static_cast<float>(a); });
  t.add("cvt_f64_i32", [](i32 a) -> double { return a; });
  t.add("cvt_f64_u32", [](u32 a) -> double { return a; });
  t.add("cvt_f16_i16", [](i16 a) -> F16 { return a; });
  t.add("cvt_f16_u16", [](u16 a) -> F16 { return a; });
  t.add("cvt_f32_ubyte0", [](u32 a) { return static_cast<float>(a & 0xff); });
  t.add("cvt_f32_ubyte1", [](u32 a) { return static_cast<float>(a >> 8 & 0xff); });
  t.add("cvt_f32_ubyte2", [](u32 a) { return static_cast<float>(a >> 16 & 0xff); });
  t.add("cvt_f32_ubyte3", [](u32 a) { return static_cast<float>(a >> 24); });
  t.add("cvt_off_f32_i4", [](u32 a) { return static_cast<float>(sign_extend(a, 4)) / 16; });
  t.add("cvt_i32_f32", [](float a) { return to_integer<i32>(a); });
  t.add("cvt_u32_f32", [](float a) { return to_integer<u32>(a); });
  t.add("cvt_i32_f64", [](double a) { return to_integer<i32>(a); });
  t.add("cvt_u32_f64", [](double a) { return to_integer<u32>(a); });
  t.add("cvt_i16_f16", [](F16 a) { return to_integer<i16>(a); });
  t.add("cvt_u16_f16", [](F16 a) { return to_integer<u16>(a); });
  t.add("cvt_flr_i32_f32 cvt_floor_i32_f32",
        [](float a) { return to_integer<i32>(std::floor(a)); });
  t.add("cvt_rpi_i32_f32 cvt_nearest_i32_f32",
        [](float a) { return to_integer<i32>(std::floor(a + 0.5)); });
  t.add("cvt_pk_i16_f32",
        [](float a, float b) { return pack_halves(to_integer<i16>(a), to_integer<i16>(b)); });
  t.add("cvt_pk_u16_f32",
        [](float a, float b) { return pack_halves(to_integer<u16>(a), to_integer<u16>(b)); });
  t.add("cvt_pk_u8_f32", [](float a, u32 byte, u32 old) {
    const u32 shift = 8 * (byte & 3);
    return (old & ~(0xffU << shift)) | u32{to_integer<u8>(std::nearbyint(a))} << shift;
  });
  t.add("cvt_f32_f64", [](double a) { return static_cast<float>(a); });
  t.add("cvt_f64_f32", [](float a) -> double { return a; });
  t.add("cvt_f16_f32", [](float a) -> F16 { return a; });
  t.add("cvt_f32_f16", [](F16 a) { return from_f16(a.bits); });
  t.add("cvt_hi_f32_f16", [](u32 a) { return from_f16(a >> 16); }, kKeepsHalfSubnormals);
  t.add("cvt_f32_bf16", [](Bf16 a) { return from_bf16(a.bits); }, kIgnoresMode);
  t.add("pack_b32_f16", [](F16 a, F16 b) { return pack_halves(a.bits, b.bits); });
  t.add("cvt_pk_f16_f32",
        [](float a, float b, Mode mode) { return pack_f16(a, b, overflow_rule(mode), mode); });
  constexpr u8 kMerges = kIgnoresMode | kKeepsOtherHalf;
  t.add(
      "cvt_sr_f16_f32",
      [](float a, u32 random, Mode mode) -> u16 { return stochastic(a, random, kF16, mode); },
      kMerges | kKeepsHalfSubnormals);
  t.add(
      "cvt_sr_bf16_f32",
      [](float a, u32 random) -> u16 {
        return encode_float(round_stochastically(a, random, kBf16), kBf16);
      },
      kMerges);
  t.add("prng_b32", [](u32 a) { return next_random(a); });
  t.add("cvt_pk_bf16_f32", [](float a, float b) { return pack(kBf16, a, b); }, kIgnoresMode);
  t.add(
      "cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32",
      [](float a, float b, Mode mode) { return pack_f16(a, b, Rounding::TowardZero, mode); },
      kIgnoresMode);
}

template <class T>
void add_normalized(VectorTable& t, const std::string& type) {
  const auto names = [&](const char* from) {
    return format("cvt_pknorm_{0}_{1} cvt_pk_norm_{0}_{1}", type, from);
  };
  t.add("cvt_norm_" + type + "_f16", [](F16 a) { return normalized<T>(a); });
  t.add(names("f16"), [](F16 a, F16 b) { return pack_halves(normalized<T>(a), normalized<T>(b)); });
  t.add(names("f32"),
        [](float a, float b) { return pack_halves(normalized<T>(a), normalized<T>(b)); });
}

template <const FloatFormat& kFormat, class From>
void add_scaled_stochastic(VectorTable& t, const std::string& types) {
  t.add(
      "cvt_scalef32_sr_" + types,
      [](From a, u32 random, float scale, Mode mode) -> u8 {
        return stochastic(a / power(scale), random, kFormat, mode);
      },
      kScaledFrom<From>);
}

template <class Pair>
void add_stochastic_fp4(VectorTable& t, const std::string& type) {
  const auto narrow = [](Pair a, u32 random, float scale) -> u8 {
    return pack(kFp4, round_stochastically(item_of(a, 0) / power(scale), random, kFp4),
                round_stochastically(item_of(a, 1) / power(scale), next_random(random), kFp4));
  };
  t.add("cvt_scalef32_sr_pk_fp4_" + type, narrow, kScaledFrom<Pair>);
}

// Rows for one 8-bit format, which is `kFnuz` on gfx942.
template <const FloatFormat& kOcp, const FloatFormat& kFnuz>
void add_fp8(VectorTable& t, const std::string& type) {
  static constexpr auto kFormat = [](Mode mode) { return mode.bits & kModeFnuz ? kFnuz : kOcp; };
  constexpr u8 kFlags = kIgnoresMode | kKeepsOtherHalf;
  t.add("cvt_f32_" + type, [](u8 a, Mode mode) { return decode_float(a, kFormat(mode)); }, kFlags);
  add_scaled_stochastic<kOcp, float>(t, type + "_f32");
  add_scaled_stochastic<kOcp, F16>(t, type + "_f16");
  add_scaled_stochastic<kOcp, Bf16>(t, type + "_bf16");
  t.add("cvt_pk_f32_" + type, [](u16 a, Mode mode) {
    return pack_f32(decode_float(a, kFormat(mode)), decode_float(a >> 8, kFormat(mode)));
  });
  t.add(
      "cvt_pk_" + type + "_f32",
      [](float a, float b, Mode mode) -> u16 {
        return pack(kFormat(mode), a, b, overflow_rule(mode));
      },
      kFlags);
  t.add(
      "cvt_sr_" + type + "_f32",
      [](float a, u32 random, Mode mode) -> u8 {
        return stochastic(a, random, kFormat(mode), mode);
      },
      kFlags);
  t.add(
      "cvt_scalef32_f32_" + type,
      [](u8 a, float scale) -> float { return decode_float(a, kOcp) * power(scale); }, kFlags);
  t.add(
      "cvt_scalef32_f16_" + type,
      [](u8 a, float scale) -> F16 { return decode_float(a, kOcp) * power(scale); },
      kFlags | kKeepsHalfSubnormals);
}

// gfx950's scaled conversions of two values, which take `Packed` in the narrow format.
template <const FloatFormat& kFormat, class Packed>
void add_scaled_pairs(VectorTable& t, const std::string& type) {
  static constexpr auto kWiden = [](Packed a, int i, float scale) {
    return decode_float(a >> i * kFormat.bits(), kFormat) * power(scale);
  };
  static constexpr auto kNarrow = [](float a, float b, float scale, Mode mode) -> Packed {
    return pack(kFormat, a / power(scale), b / power(scale), overflow_rule(mode));
  };
  constexpr u8 kFlags = kIgnoresMode | kKeepsOtherHalf;
  const std::string stem = "cvt_scalef32_pk_";
  t.add(
      stem + "f32_" + type,
      [](Packed a, float s) { return pack_f32(kWiden(a, 0, s), kWiden(a, 1, s)); }, kFlags);
  t.add(
      stem + "f16_" + type,
      [](Packed a, float s, Mode mode) {
        return pack(kF16, kWiden(a, 0, s), kWiden(a, 1, s), overflow_rule(mode));
      },
      kFlags | kKeepsHalfSubnormals);
  t.add(
      stem + "bf16_" + type,
      [](Packed a, float s) { return pack(kBf16, kWiden(a, 0, s), kWiden(a, 1, s)); }, kFlags);
  t.add(stem + type + "_f32", kNarrow, kKeepsOtherHalf | kScaledFrom<float>);
  t.add(
      stem + type + "_f16",
      [](F16Pair a, float s, Mode mode) { return kNarrow(item_of(a, 0), item_of(a, 1), s, mode); },
      kKeepsOtherHalf | kScaledFrom<F16Pair>);
  t.add(
      stem + type + "_bf16",
      [](Bf16Pair a, float s, Mode mode) { return kNarrow(item_of(a, 0), item_of(a, 1), s, mode); },
      kFlags);
}

}  // namespace

void add_conversion_rows(VectorTable& t) {
  add_wide(t);
  add_normalized<i16>(t, "i16");
  add_normalized<u16>(t, "u16");
  add_stochastic_fp4<u64>(t, "f32");
  add_stochastic_fp4<F16Pair>(t, "f16");
  add_stochastic_fp4<Bf16Pair>(t, "bf16");
  add_fp8<kFp8, kFp8Fnuz>(t, "fp8");
  add_fp8<kBf8, kBf8Fnuz>(t, "bf8");
  add_scaled_pairs<kFp8, u16>(t, "fp8");
  add_scaled_pairs<kBf8, u16>(t, "bf8");
  add_scaled_pairs<kFp4, u8>(t, "fp4");
}

}  // namespace rocke::emu
