#include "emulator/numbers.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace rocke::emu {
namespace {

using Specials = FloatFormat::Specials;

uint32_t sign_bit(const FloatFormat& format) { return 1U << (format.bits() - 1); }

uint32_t largest_finite(const FloatFormat& format) {
  const uint32_t ones = sign_bit(format) - 1;
  if (format.specials == Specials::Ieee) return ones - (1U << format.fraction_bits);
  return format.specials == Specials::OneNan ? ones - 1 : ones;
}

enum class Magnitude : uint8_t { Nearest, Smaller, Larger };

// The pattern of |value| if the format's exponent had no upper end.
uint64_t round_magnitude(double value, const FloatFormat& format, Magnitude toward) {
  const auto bits = std::bit_cast<uint64_t>(std::fabs(value));
  const int exponent = static_cast<int>(bits >> 52) - 1023 + format.bias;
  const int dropped = 52 - format.fraction_bits + std::max(1 - exponent, 0);
  if (dropped > 54) return toward == Magnitude::Larger && bits != 0;
  uint64_t significand = (bits & low_bits(52)) | 1ULL << 52;
  if (toward == Magnitude::Nearest)
    significand += low_bits(dropped - 1) + (significand >> dropped & 1);
  if (toward == Magnitude::Larger) significand += low_bits(dropped);
  const auto above_subnormal = static_cast<uint64_t>(std::max(exponent - 1, 0));
  return (above_subnormal << format.fraction_bits) + (significand >> dropped);
}

}  // namespace

float decode_float(uint32_t bits, const FloatFormat& format) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const bool negative = (bits & sign_bit(format)) != 0;
  const uint32_t magnitude = bits & (sign_bit(format) - 1);
  if (format.specials == Specials::Fnuz && negative && magnitude == 0) return kNan;
  float value = kNan;
  if (magnitude <= largest_finite(format)) {
    const auto exponent = static_cast<int>(magnitude >> format.fraction_bits);
    const uint64_t hidden = exponent > 0 ? 1U << format.fraction_bits : 0;
    value = std::ldexp(static_cast<float>((magnitude & low_bits(format.fraction_bits)) | hidden),
                       std::max(exponent, 1) - format.bias - format.fraction_bits);
  } else if (format.specials == Specials::Ieee && magnitude == largest_finite(format) + 1) {
    value = std::numeric_limits<float>::infinity();
  }
  return negative ? -value : value;
}

uint32_t encode_float(double value, const FloatFormat& format, Rounding rounding) {
  const uint32_t sign = std::signbit(value) ? sign_bit(format) : 0;
  const uint32_t largest = largest_finite(format);
  if (std::isfinite(value)) {
    const bool away = rounding == (sign != 0 ? Rounding::Down : Rounding::Up);
    const Magnitude toward = rounding <= Rounding::Saturate ? Magnitude::Nearest
                             : away                         ? Magnitude::Larger
                                                            : Magnitude::Smaller;
    const uint64_t magnitude = round_magnitude(value, format, toward);
    if (magnitude == 0 && format.specials == Specials::Fnuz) return 0;
    if (magnitude <= largest) return sign | static_cast<uint32_t>(magnitude);
    if (rounding != Rounding::NearestEven && !away) return sign | largest;
  }
  if (format.specials == Specials::Finite) return sign | largest;
  if (format.specials == Specials::Fnuz) return sign_bit(format);
  const bool quiet = format.specials == Specials::Ieee && std::isnan(value);
  return sign | (largest + 1) | (quiet ? 1U << (format.fraction_bits - 1) : 0);
}

double round_stochastically(double value, uint32_t random, const FloatFormat& format) {
  if (!std::isfinite(value) || value == 0) return value;
  const int last_place = std::max(std::ilogb(value), 1 - format.bias) - format.fraction_bits;
  const double units = std::floor(std::ldexp(std::fabs(value), -last_place) + random * 0x1p-32);
  return std::copysign(std::ldexp(units, last_place), value);
}

double decode_scale(uint32_t byte) {
  byte &= 0xff;
  return byte == 0xff ? std::numeric_limits<double>::quiet_NaN()
                      : std::bit_cast<double>(uint64_t{byte + 1023 - 127} << 52);
}

double min_number(double a, double b) {
  if (a == b) return std::signbit(a) ? a : b;
  return a < b || std::isnan(b) ? a : b;
}

double max_number(double a, double b) {
  if (a == b) return std::signbit(a) ? b : a;
  return a > b || std::isnan(b) ? a : b;
}

double minimum(double a, double b) { return std::isunordered(a, b) ? a + b : min_number(a, b); }
double maximum(double a, double b) { return std::isunordered(a, b) ? a + b : max_number(a, b); }

}  // namespace rocke::emu
