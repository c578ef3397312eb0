// The narrow floating-point formats, as the hardware reads and rounds them.
#pragma once

#include <bit>
#include <cstdint>

namespace rocke::emu {

struct FloatFormat {
  // Ieee: the top exponent holds infinity and NaN. OneNan: only all ones is NaN. Fnuz: the pattern
  // of negative zero is NaN. Finite: every pattern is a number.
  enum class Specials : uint8_t { Ieee, OneNan, Fnuz, Finite };
  int exponent_bits, fraction_bits, bias;
  Specials specials;

  constexpr int bits() const { return 1 + exponent_bits + fraction_bits; }
};

constexpr FloatFormat kF32{8, 23, 127, FloatFormat::Specials::Ieee};
constexpr FloatFormat kF16{5, 10, 15, FloatFormat::Specials::Ieee};
constexpr FloatFormat kBf16{8, 7, 127, FloatFormat::Specials::Ieee};
constexpr FloatFormat kFp8{4, 3, 7, FloatFormat::Specials::OneNan};
constexpr FloatFormat kBf8{5, 2, 15, FloatFormat::Specials::Ieee};
constexpr FloatFormat kFp8Fnuz{4, 3, 8, FloatFormat::Specials::Fnuz};
constexpr FloatFormat kBf8Fnuz{5, 2, 16, FloatFormat::Specials::Fnuz};
constexpr FloatFormat kFp6{2, 3, 1, FloatFormat::Specials::Finite};
constexpr FloatFormat kBf6{3, 2, 3, FloatFormat::Specials::Finite};
constexpr FloatFormat kFp4{2, 1, 1, FloatFormat::Specials::Finite};

// Saturate rounds to nearest too, but a finite value never overflows.
enum class Rounding : uint8_t { NearestEven, Saturate, TowardZero, Up, Down };

// Bits above the format's width are ignored.
float decode_float(uint32_t bits, const FloatFormat& format);
uint32_t encode_float(double value, const FloatFormat& format,
                      Rounding rounding = Rounding::NearestEven);

// `value` on the format's grid: 32 random bits are added below the last place, and cut off again.
double round_stochastically(double value, uint32_t random, const FloatFormat& format);
// The step of v_prng_b32, which conversions of several values also take between them.
constexpr uint32_t next_random(uint32_t state) { return state << 1 ^ (state >> 31 ? 197 : 0); }

// An E8M0 block scale: 2^(byte - 127), or NaN for 255.
double decode_scale(uint32_t byte);

inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }

// decode_float for the two formats that loops over lanes read most.
inline float from_bf16(uint32_t bits) { return as_float(bits << 16); }
inline float from_f16(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const uint32_t subnormal = as_bits(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  return as_float((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// The low `bits` bits of `value`, as a signed number.
inline int32_t sign_extend(uint32_t value, unsigned bits) {
  return static_cast<int32_t>(value << (32 - bits)) >> (32 - bits);
}

// `bits` ones, for 0 to 64 bits.
constexpr uint64_t low_bits(unsigned bits) { return bits >= 64 ? ~0ULL : (1ULL << bits) - 1; }

inline uint32_t reverse_bits(uint32_t value) {
  uint32_t reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (value >> bit & 1) << (31 - bit);
  return reversed;
}

// The hardware's minimum and maximum put -0 below +0. The first two pass over a NaN; the last two
// return it.
double min_number(double a, double b);
double max_number(double a, double b);
double minimum(double a, double b);
double maximum(double a, double b);

}  // namespace rocke::emu
