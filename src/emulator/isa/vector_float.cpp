// Rows of the vector ALU: floating point.
//
// Reciprocals, roots, exponentials and sines are rounded from the exact value. The hardware's are
// within about one unit in the last place of that.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "emulator/isa/vector_rows.h"

namespace rocke::emu {
namespace {

// What T computes in, and what holds a quotient or a scaled sum of T without overflow.
template <class T>
using Value = std::conditional_t<std::is_same_v<T, F16>, double, T>;
template <class T>
using Wider = std::conditional_t<std::is_same_v<T, double>, long double, double>;
template <class T>
using Exponent = std::conditional_t<std::is_same_v<T, F16>, i16, i32>;

template <class T>
T fused(T a, T b, T c) {
  return std::fma(Value<T>{a}, Value<T>{b}, Value<T>{c});
}

// Bit n of v_cmp_class's mask: signalling and quiet NaN; negative infinity, normal, subnormal and
// zero; then the positive ones in the opposite order.
bool in_class(u64 bits, int exponent_bits, int fraction_bits, u32 mask) {
  const u64 fraction = bits & low_bits(fraction_bits);
  const u64 exponent = bits >> fraction_bits & low_bits(exponent_bits);
  const bool top = exponent == low_bits(exponent_bits);
  if (top && fraction != 0) return mask >> (fraction >> (fraction_bits - 1)) & 1;
  const int size = top ? 3 : exponent != 0 ? 2 : fraction != 0;
  return mask >> (bits >> (exponent_bits + fraction_bits) ? 5 - size : 6 + size) & 1;
}

template <class T>
bool is_signalling(T x) {
  if constexpr (std::is_same_v<T, F16>) {
    return in_class(x.bits, 5, 10, 1);
  } else if constexpr (std::is_same_v<T, float>) {
    return in_class(as_bits(x), 8, 23, 1);
  } else {
    return in_class(std::bit_cast<u64>(x), 11, 52, 1);
  }
}

// Minimum and maximum pass over a NaN, but in IEEE mode a signalling one comes out quiet.
template <bool kGreatest, class T>
T extreme(T a, T b, Mode mode) {
  if (a < b || a > b) return (a > b) == kGreatest ? a : b;
  if ((mode.bits & kModeIeee) != 0 && (is_signalling(a) || is_signalling(b)))
    return is_signalling(a) ? a + a : b + b;
  return kGreatest ? max_number(a, b) : min_number(a, b);
}

template <bool kFirst, bool kSecond, class T>
T extreme(T a, T b, T c, Mode mode) {
  return extreme<kSecond>(extreme<kFirst>(a, b, mode), c, mode);
}

constexpr bool kMin = false, kMax = true;

template <class T>
T median(T a, T b, T c, Mode mode) {
  if (std::isnan(Value<T>{a}) || std::isunordered(Value<T>{b}, Value<T>{c}))
    return extreme<kMin, kMin>(a, b, c, mode);
  return max_number(min_number(a, b), min_number(max_number(a, b), c));
}

template <class T>
T fraction(T x) {
  const double below_one =
      std::is_same_v<T, F16> ? 1 - 0x1p-11 : std::nextafter(Value<T>{1}, Value<T>{0});
  return std::min<double>(x - std::floor(x), below_one);
}

// Whatever the rounding mode.
template <class T>
T nearest_even(T x) {
  return std::fabs(x - std::trunc(x)) == T{0.5} ? 2 * std::round(x / 2) : std::round(x);
}

// The angle is in turns.
double sine(double turns) {
  const double reduced = std::remainder(turns, 1);
  return std::fabs(reduced) == 0.5 ? 0 : std::sin(2 * std::numbers::pi * reduced);
}

// A division is v_div_scale of both sides, Newton steps, v_div_fmas and v_div_fixup. The first
// moves its operands away from the subnormals, and its carry tells v_div_fmas to move the quotient
// back.
template <class T>
constexpr int kDivisionScale = sizeof(T) == 4 ? 64 : 128;

template <class T>
WithCarry<T> scale_for_division(T x, T denominator, T numerator) {
  using Limits = std::numeric_limits<T>;
  if (numerator == 0 || denominator == 0) return {Limits::quiet_NaN(), false};
  const auto exponent = [](T value) {
    return std::clamp(std::ilogb(value), Limits::min_exponent - 2, Limits::max_exponent) +
           Limits::max_exponent - 1;
  };
  const auto tiny = [](Wider<T> value) { return std::fabs(value) < Limits::min(); };
  const T up = std::ldexp(x, kDivisionScale<T>), down = std::ldexp(x, -kDivisionScale<T>);
  const bool tiny_reciprocal = tiny(Wider<T>{1} / denominator);
  const bool tiny_quotient = tiny(Wider<T>{numerator} / denominator);
  if (exponent(numerator) - exponent(denominator) >= Limits::max_exponent * 3 / 4)
    return {x == denominator ? up : x, true};
  if (tiny(denominator)) return {up, false};
  if (tiny_reciprocal && tiny_quotient) return {x == denominator ? down : x, true};
  if (tiny_reciprocal) return {down, false};
  if (tiny_quotient) return {x == numerator ? up : x, true};
  return {exponent(numerator) <= (sizeof(T) == 4 ? 23 : 53) ? up : x, false};
}

template <class T>
T finish_division(T a, T b, T quotient, bool scaled) {
  if (!scaled) return std::fma(a, b, quotient);
  const Wider<T> sum = std::fma(Wider<T>{a}, Wider<T>{b}, Wider<T>{quotient});
  return static_cast<T>(
      std::ldexp(sum, std::fabs(quotient) >= 1 ? kDivisionScale<T> : -kDivisionScale<T>));
}

double fix_division(double quotient, double denominator, double numerator) {
  const auto ordinary = [](double x) { return std::isfinite(x) && x != 0; };
  // Between ordinary numbers, a NaN means that the Newton steps overflowed.
  if (!ordinary(numerator) || !ordinary(denominator) || std::isnan(quotient))
    return numerator / denominator;
  return std::copysign(quotient, std::signbit(numerator) == std::signbit(denominator) ? 1 : -1);
}

// 53 bits of 2/pi, for reducing the argument of a double's sine.
double two_over_pi_segment(double x, u32 segment) {
  static constexpr std::array<u64, 19> kBits = {
      0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484,
      0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f,
      0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d, 0x7527bac7ebe5f17b,
      0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
  };
  constexpr int kStoredBits = 1201;
  const auto exponent = static_cast<int>(std::bit_cast<u64>(x) >> 52 & 0x7ff);
  const int first = static_cast<int>(segment & 31) * 53 + std::max(exponent - 1077, 0);
  u64 bits = 0;
  for (int i = first; i < first + 53; ++i)
    bits = bits << 1 | (i < kStoredBits ? kBits[i / 64] >> (63 - i % 64) & 1 : 0);
  return std::ldexp(static_cast<double>(bits), -53 - first + (exponent >= 1968 ? 128 : 0));
}

template <class T>
void add_common(VectorTable& t, const std::string& type) {
  using V = Value<T>;
  const auto name = [&](const char* stem) { return stem + ("_" + type); };
  t.add(name("cmp"), [](T a, T b, Parameter holds) { return compare<V>(a, b, holds); });
  t.add(name("add"), [](T a, T b) -> T { return a + b; });
  t.add(name("mul"), [](T a, T b) -> T { return a * b; });
  const auto fma = [](T a, T b, T c) { return fused(a, b, c); };
  t.add(name("fma") + " " + name("fmaak") + " " + name("fmamk"), fma);
  t.add(name("fmac"), fma, kAccumulates);
  t.add(name("min"), [](T a, T b, Mode mode) { return extreme<kMin>(a, b, mode); });
  t.add(name("max"), [](T a, T b, Mode mode) { return extreme<kMax>(a, b, mode); });
  t.add(name("minimum"), [](T a, T b) -> T { return minimum(a, b); });
  t.add(name("maximum"), [](T a, T b) -> T { return maximum(a, b); });
  t.add(name("trunc"), [](T a) -> T { return std::trunc(V{a}); });
  t.add(name("floor"), [](T a) -> T { return std::floor(V{a}); });
  t.add(name("ceil"), [](T a) -> T { return std::ceil(V{a}); });
  t.add(name("rndne"), [](T a) -> T { return nearest_even(V{a}); });
  t.add(name("fract"), [](T a) { return fraction(a); });
  t.add(name("ldexp"), [](T a, Exponent<T> n) -> T { return std::ldexp(V{a}, n); });
  t.add(name("frexp_mant"), [](T a) -> T {
    int exponent = 0;
    return std::frexp(V{a}, &exponent);
  });
  t.add(name(sizeof(Exponent<T>) == 2 ? "frexp_exp_i16" : "frexp_exp_i32"), [](T a) -> Exponent<T> {
    return std::isfinite(V{a}) && a != 0 ? std::ilogb(V{a}) + 1 : 0;
  });
  t.add(name("rcp") + " " + name("rcp_iflag"), [](T a) -> T { return 1 / a; }, kTranscendental);
  t.add(name("sqrt"), [](T a) -> T { return std::sqrt(V{a}); }, kTranscendental);
  t.add(name("rsq"), [](T a) -> T { return 1 / std::sqrt(double{a}); }, kTranscendental);
  t.add(name("div_fixup"), [](T q, T d, T n) -> T { return fix_division(q, d, n); });
}

template <class T>
void add_narrow(VectorTable& t, const std::string& type) {
  const auto name = [&](const char* stem) { return stem + ("_" + type); };
  t.add(name("sub"), [](T a, T b) -> T { return a - b; });
  const auto mad = [](T a, T b, T c) -> T {
    if constexpr (std::is_same_v<T, F16>) return from_f16(encode_float(a * b, kF16)) + c;
    return a * b + c;
  };
  t.add(name("mad") + " " + name("madak") + " " + name("madmk"), mad);
  t.add(name("mac"), mad, kAccumulates);
  t.add(name("min3"), [](T a, T b, T c, Mode m) { return extreme<kMin, kMin>(a, b, c, m); });
  t.add(name("max3"), [](T a, T b, T c, Mode m) { return extreme<kMax, kMax>(a, b, c, m); });
  t.add(name("minmax"), [](T a, T b, T c, Mode m) { return extreme<kMin, kMax>(a, b, c, m); });
  t.add(name("maxmin"), [](T a, T b, T c, Mode m) { return extreme<kMax, kMin>(a, b, c, m); });
  t.add(name("minimum3"), [](T a, T b, T c) -> T { return minimum(minimum(a, b), c); });
  t.add(name("maximum3"), [](T a, T b, T c) -> T { return maximum(maximum(a, b), c); });
  t.add(name("minimummaximum"), [](T a, T b, T c) -> T { return maximum(minimum(a, b), c); });
  t.add(name("maximumminimum"), [](T a, T b, T c) -> T { return minimum(maximum(a, b), c); });
  t.add(name("med3"), [](T a, T b, T c, Mode mode) { return median(a, b, c, mode); });
  t.add(name("exp"), [](T a) -> T { return std::exp2(double{a}); }, kTranscendental);
  t.add(name("log"), [](T a) -> T { return std::log2(double{a}); }, kTranscendental);
  t.add(name("sin"), [](T a) -> T { return sine(a); }, kTranscendental);
  t.add(
      name("cos"), [](T a) -> T { return sine(std::remainder(double{a}, 1) + 0.25); },
      kTranscendental);
}

template <class T>
void add_division(VectorTable& t, const std::string& type) {
  t.add("div_scale_" + type, [](T x, T d, T n) { return scale_for_division(x, d, n); });
  t.add("div_fmas_" + type,
        [](T a, T b, T q, bool scaled) { return finish_division(a, b, q, scaled); });
}

template <class Pair>
double dot2(Pair a, Pair b) {
  return double{item_of(a, 0)} * item_of(b, 0) + double{item_of(a, 1)} * item_of(b, 1);
}

float dot4(u32 a, const FloatFormat& a_format, u32 b, const FloatFormat& b_format, double sum) {
  for (int at = 0; at < 32; at += 8)
    sum += decode_float(a >> at, a_format) * decode_float(b >> at, b_format);
  return static_cast<float>(sum);
}

template <class Pair, class T>
void add_dot2(VectorTable& t, const std::string& type) {
  const auto to_f32 = [](Pair a, Pair b, float c) -> float { return dot2(a, b) + c; };
  constexpr u8 kFlags = std::is_same_v<T, F16> ? kKeepsHalfSubnormals : 0;
  t.add("dot2_f32_" + type, to_f32, kFlags | kDot);
  t.add(format("dot2c_f32_{0} dot2acc_f32_{0}", type), to_f32, kFlags | kDot | kAccumulates);
  t.add(
      format("dot2_{0}_{0}", type), [](Pair a, Pair b, T c) -> T { return dot2(a, b) + c; },
      kFlags);
}

}  // namespace

void add_float_rows(VectorTable& t) {
  add_common<F16>(t, "f16");
  add_common<float>(t, "f32");
  add_common<double>(t, "f64");
  add_narrow<F16>(t, "f16");
  add_narrow<float>(t, "f32");
  add_division<float>(t, "f32");
  add_division<double>(t, "f64");
  add_dot2<F16Pair, F16>(t, "f16");
  add_dot2<Bf16Pair, Bf16>(t, "bf16");
  t.add("dot4_f32_fp8_fp8", [](u32 a, u32 b, float c) { return dot4(a, kFp8, b, kFp8, c); });
  t.add("dot4_f32_fp8_bf8", [](u32 a, u32 b, float c) { return dot4(a, kFp8, b, kBf8, c); });
  t.add("dot4_f32_bf8_fp8", [](u32 a, u32 b, float c) { return dot4(a, kBf8, b, kFp8, c); });
  t.add("dot4_f32_bf8_bf8", [](u32 a, u32 b, float c) { return dot4(a, kBf8, b, kBf8, c); });
  t.add(
      "cmp_class_f16", [](F16 a, u32 mask) { return in_class(a.bits, 5, 10, mask); }, kIgnoresMode);
  t.add(
      "cmp_class_f32", [](float a, u32 mask) { return in_class(as_bits(a), 8, 23, mask); },
      kIgnoresMode);
  t.add(
      "cmp_class_f64",
      [](double a, u32 mask) { return in_class(std::bit_cast<u64>(a), 11, 52, mask); },
      kIgnoresMode);
  t.add("mul_legacy_f32 mul_dx9_zero_f32",
        [](float a, float b) { return a == 0 || b == 0 ? 0 : a * b; });
  const auto fma_or_zero = [](float a, float b, float c) {
    return a == 0 || b == 0 ? c : std::fma(a, b, c);
  };
  t.add("fma_dx9_zero_f32", fma_or_zero);
  t.add("fmac_dx9_zero_f32", fma_or_zero, kAccumulates);
  t.add("trig_preop_f64", [](double x, u32 segment) { return two_over_pi_segment(x, segment); });
  // v_fma_mix widens its sources first.
  t.add("fma_mix_f32", [](float a, float b, float c) { return std::fma(a, b, c); });
  t.add("fma_mixlo_f16 fma_mixhi_f16",
        [](float a, float b, float c) -> F16 { return std::fma(a, b, c); });
}

}  // namespace rocke::emu
