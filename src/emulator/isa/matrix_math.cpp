#include "emulator/isa/matrix_math.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace rocke::emu {
namespace {

void multiply_portably(const MatrixBlock& block, const float* a, const float* b, float* d) {
  constexpr int kWidth = 4;  // divides every instruction's columns
  for (size_t i = 0; i < block.a_row.size(); ++i) {
    for (int first = 0; first < block.columns; first += kWidth) {
      std::array<float, kWidth> sum{};
      for (size_t k = 0; k < block.a_k.size(); ++k)
        for (int j = 0; j < kWidth; ++j)
          sum[j] += a[block.a_row[i] + block.a_k[k]] * b[block.b_k[k] + first + j];
      for (int j = 0; j < kWidth; ++j) d[block.d_row[i] + first + j] += sum[j];
    }
  }
}

#if defined(__x86_64__)
bool has_avx2() {
  static const bool kFound = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                             __builtin_cpu_supports("f16c");
  return kFound;
}

// Four rows by sixteen columns at a time, which is eight accumulators.
__attribute__((target("avx2,fma"))) void multiply_with_avx2(const MatrixBlock& block,
                                                            const float* a, const float* b,
                                                            float* d) {
  const size_t depth = block.a_k.size();
  for (size_t row = 0; row < block.a_row.size(); row += 4) {
    const uint16_t* a_row = &block.a_row[row];
    for (int column = 0; column < block.columns; column += 16) {
      __m256 sum[4][2] = {};
      for (size_t k = 0; k < depth; ++k) {
        const float* a_column = a + block.a_k[k];
        const float* b_row = b + block.b_k[k] + column;
        const __m256 left = _mm256_loadu_ps(b_row), right = _mm256_loadu_ps(b_row + 8);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const __m256 x = _mm256_set1_ps(a_column[a_row[i]]);
          sum[i][0] = _mm256_fmadd_ps(x, left, sum[i][0]);
          sum[i][1] = _mm256_fmadd_ps(x, right, sum[i][1]);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        float* to = d + block.d_row[row + i] + column;
        _mm256_storeu_ps(to, _mm256_loadu_ps(to) + sum[i][0]);
        _mm256_storeu_ps(to + 8, _mm256_loadu_ps(to + 8) + sum[i][1]);
      }
    }
  }
}

__attribute__((target("avx2,f16c"))) void unpack_with_f16c(const uint32_t* reg, float* items) {
  // Gathers the low halves of eight lanes, then their high halves.
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  for (int lane = 0; lane < 64; lane += 8) {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(reg + lane));
    const __m256i halves = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(words, order), 0xd8);
    _mm256_storeu_ps(items + lane, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
    _mm256_storeu_ps(items + 64 + lane, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
  }
}
#endif

// A value with the exponent that the hardware aligns it by.
struct Aligned {
  double value = 0;
  int exponent = -1000;
};

int exponent_of(double value, const FloatFormat& format) {
  return std::max(std::ilogb(value), 1 - format.bias);
}

double round_down(double value, int last_place) {
  return std::ldexp(std::floor(std::ldexp(value, -last_place)), last_place);
}

constexpr int kKeptBits = 24;  // below the largest exponent of a sum

// Every `step`th product, each truncated.
Aligned sum_products(std::span<const Aligned> products, size_t first, size_t step) {
  Aligned sum;
  for (size_t i = first; i < products.size(); i += step)
    sum.exponent = std::max(sum.exponent, products[i].exponent);
  const int last_place = sum.exponent - kKeptBits;
  for (size_t i = first; i < products.size(); i += step)
    sum.value += std::ldexp(std::trunc(std::ldexp(products[i].value, -last_place)), last_place);
  return sum;
}

}  // namespace

void multiply_narrow(const MatrixBlock& block, const float* a, const float* b, float* d) {
#if defined(__x86_64__)
  if (has_avx2() && block.columns % 16 == 0) return multiply_with_avx2(block, a, b, d);
#endif
  multiply_portably(block, a, b, d);
}

void unpack_f16(const uint32_t* reg, float* items) {
#if defined(__x86_64__)
  if (has_avx2()) return unpack_with_f16c(reg, items);
#endif
  for (int lane = 0; lane < 64; ++lane) {
    items[lane] = from_f16(reg[lane]);
    items[64 + lane] = from_f16(reg[lane] >> 16);
  }
}

float exact_dot(std::span<const float> a, const FloatFormat& a_format, std::span<const float> b,
                const FloatFormat& b_format, float c) {
  std::array<Aligned, 16> storage;
  const std::span products = std::span(storage).first(a.size());
  double plain = c;
  for (size_t i = 0; i < a.size(); ++i) {
    double product = double{a[i]} * b[i];
    if (std::fabs(product) >= 0x1p128) product *= std::numeric_limits<double>::infinity();
    plain += product;
    if (product != 0 && std::isfinite(product))
      products[i] = {product, exponent_of(a[i], a_format) + exponent_of(b[i], b_format)};
  }
  if (!std::isfinite(plain)) return static_cast<float>(plain);

  // The fp8 unit sums its even and its odd products apart.
  const bool fp8 = a_format.bits() == 8;
  Aligned dot = sum_products(products, 0, fp8 ? 2 : 1);
  if (fp8) {
    const Aligned odd = sum_products(products, 1, 2);
    const int exponent = std::max(dot.exponent, odd.exponent);
    dot = {
        round_down(dot.value, exponent - kKeptBits) + round_down(odd.value, exponent - kKeptBits),
        exponent};
  }
  const int c_exponent = exponent_of(c, kF32), exponent = std::max(dot.exponent, c_exponent);
  const bool c_is_lost = fp8 && c_exponent < exponent - kKeptBits - 1;
  const double sum =
      round_down(dot.value, exponent - 32) + (c_is_lost ? 0 : round_down(c, exponent - kKeptBits));
  return static_cast<float>(round_down(sum, exponent_of(sum, kF32) - 31));
}

}  // namespace rocke::emu
