#include "support/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/error.h"

namespace rocke {
namespace {

uint64_t encode_ieee(double value, int exponent_bits, int fraction_bits) {
  const uint64_t sign = std::signbit(value) ? uint64_t{1} << (exponent_bits + fraction_bits) : 0;
  const uint64_t infinity = ((uint64_t{1} << exponent_bits) - 1) << fraction_bits;
  if (std::isnan(value)) return infinity | uint64_t{1} << (fraction_bits - 1);
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;
  const int lowest = 2 - (1 << (exponent_bits - 1));
  const int exponent = std::max(std::ilogb(value), lowest);
  // The significand's leading one carries into the exponent field, also when rounding overflows.
  const double significand = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
  const uint64_t magnitude = (static_cast<uint64_t>(exponent - lowest) << fraction_bits) +
                             static_cast<uint64_t>(significand);
  return sign | std::min(magnitude, infinity);
}

}  // namespace

uint64_t encode_float(double value, DType type) {
  switch (type) {
    case DType::F16: return encode_ieee(value, 5, 10);
    case DType::BF16: return encode_ieee(value, 8, 7);
    case DType::F32: return encode_ieee(value, 8, 23);
    case DType::F64: return std::bit_cast<uint64_t>(value);
    default: fail<TypeError>("a number cannot be written as {}; convert it from f32.", name(type));
  }
}

}  // namespace rocke
