// Integer helpers and the 16-bit floating-point formats.
#pragma once

#include <bit>
#include <cstdint>

#include "support/dtype.h"

namespace rocke {

template <class Int>
constexpr Int ceil_div(Int a, Int b) {
  return a / b + (a % b > 0 ? 1 : 0);
}

template <class Int>
constexpr Int round_up(Int a, Int multiple) {
  return ceil_div(a, multiple) * multiple;
}

constexpr bool is_power_of_two(int64_t n) { return n > 0 && (n & (n - 1)) == 0; }

// The first power of two that is at least `least`.
constexpr int power_of_two_from(int least) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(least)));
}

// The low `bits` bits of `value`, sign-extended.
constexpr int64_t sign_extend(uint64_t value, int bits) {
  return static_cast<int64_t>(value << (64 - bits)) >> (64 - bits);
}

// The low `bits` bits of `value`.
constexpr uint64_t low_bits(int64_t value, int bits) {
  return static_cast<uint64_t>(value) << (64 - bits) >> (64 - bits);
}

// The bits of the f16, bf16, f32 or f64 nearest to `value`, ties to even.
uint64_t encode_float(double value, DType type);

}  // namespace rocke
