// Rows of the vector ALU: integers and bits.
#include <algorithm>
#include <limits>

#include "emulator/isa/vector_rows.h"

namespace rocke::emu {
namespace {

template <class T>
T saturate(i64 value) {
  return static_cast<T>(
      std::clamp<i64>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

template <class T>
T median(T a, T b, T c) {
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

WithCarry<u32> with_carry(u64 exact) { return {static_cast<u32>(exact), exact >> 32 != 0}; }
u64 u24(u32 value) { return value & 0xffffff; }
i64 i24(u32 value) { return sign_extend(value, 24); }
u32 distance(u32 a, u32 b) { return a > b ? a - b : b - a; }
u32 leading_zeros(u32 value) { return value == 0 ? ~0U : std::countl_zero(value); }

u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  const u64 bytes = u64{high} << 32 | low;
  const auto plain = [&](int at) {
    return static_cast<u32>(bytes >> 8 * (selectors >> at & 7) & 0xff) << at;
  };
  u32 result = plain(0) | plain(8) | plain(16) | plain(24);
  if ((selectors & 0xf8f8f8f8) == 0) return result;
  for (int at = 0; at < 32; at += 8) {
    const u32 pick = selectors >> at & 0xff;
    if (pick < 8) continue;
    // 8 to 11 copy the sign of a 16-bit word, 12 is zero and anything above is all ones.
    const bool ones = pick < 12 ? (bytes >> (16 * (pick - 8) + 15) & 1) != 0 : pick > 12;
    result = ones ? result | 0xffU << at : result & ~(0xffU << at);
  }
  return result;
}

u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
  const auto pick = [](u32 mask, u32 one, u32 zero) { return (mask & one) | (~mask & zero); };
  const auto pair = [&](int row) {
    return pick(c, 0 - (table >> (row + 1) & 1), 0 - (table >> row & 1));
  };
  return pick(a, pick(b, pair(6), pair(4)), pick(b, pair(2), pair(0)));
}

// Bit 0 of `signs` makes a's fields signed, and bit 1 b's.
i64 dot(u32 a, u32 b, unsigned bits, u32 signs) {
  const auto field = [bits](u32 value, bool is_signed) {
    return is_signed ? sign_extend(value, bits) : static_cast<i64>(value & low_bits(bits));
  };
  i64 sum = 0;
  for (unsigned at = 0; at < 32; at += bits)
    sum += field(a >> at, signs & 1) * field(b >> at, signs & 2);
  return sum;
}

u32 sum_of_distances(u32 a, u32 b, unsigned bits) {
  u32 sum = 0;
  for (unsigned at = 0; at < 32; at += bits)
    sum += distance(a >> at & low_bits(bits), b >> at & low_bits(bits));
  return sum;
}

template <class T>
void add_ordering(VectorTable& t, const std::string& type) {
  t.add("cmp_" + type, [](T a, T b, Parameter holds) { return compare(a, b, holds); });
  if constexpr (sizeof(T) < 8) {
    t.add("min_" + type, [](T a, T b) { return std::min(a, b); });
    t.add("max_" + type, [](T a, T b) { return std::max(a, b); });
    t.add("min3_" + type, [](T a, T b, T c) { return std::min(std::min(a, b), c); });
    t.add("max3_" + type, [](T a, T b, T c) { return std::max(std::max(a, b), c); });
    t.add("med3_" + type, [](T a, T b, T c) { return median(a, b, c); });
  }
  if constexpr (sizeof(T) == 4) {
    t.add("minmax_" + type, [](T a, T b, T c) { return std::max(std::min(a, b), c); });
    t.add("maxmin_" + type, [](T a, T b, T c) { return std::min(std::max(a, b), c); });
  }
}

void add_sums(VectorTable& t) {
  t.add("add_u32 add_i32", [](u32 a, u32 b) { return a + b; });
  t.add("sub_u32 sub_i32", [](u32 a, u32 b) { return a - b; });
  t.add("add_u32+clamp", [](u32 a, u32 b) { return saturate<u32>(i64{a} + b); });
  t.add("sub_u32+clamp", [](u32 a, u32 b) { return saturate<u32>(i64{a} - b); });
  t.add("add_i32+clamp", [](i32 a, i32 b) { return saturate<i32>(i64{a} + b); });
  t.add("sub_i32+clamp", [](i32 a, i32 b) { return saturate<i32>(i64{a} - b); });
  t.add("add_u16 add_i16", [](u16 a, u16 b) -> u16 { return a + b; });
  t.add("sub_u16 sub_i16", [](u16 a, u16 b) -> u16 { return a - b; });
  t.add("add_u16+clamp", [](u16 a, u16 b) { return saturate<u16>(a + b); });
  t.add("sub_u16+clamp", [](u16 a, u16 b) { return saturate<u16>(a - b); });
  t.add("add_i16+clamp", [](i16 a, i16 b) { return saturate<i16>(a + b); });
  t.add("sub_i16+clamp", [](i16 a, i16 b) { return saturate<i16>(a - b); });
  t.add("add_co_u32", [](u32 a, u32 b) { return with_carry(u64{a} + b); });
  t.add("sub_co_u32", [](u32 a, u32 b) { return with_carry(u64{a} - b); });
  t.add("addc_co_u32 add_co_ci_u32",
        [](u32 a, u32 b, bool c) { return with_carry(u64{a} + b + c); });
  t.add("subb_co_u32 sub_co_ci_u32",
        [](u32 a, u32 b, bool c) { return with_carry(u64{a} - b - c); });
  t.add("add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  t.add("xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  t.add("lshl_add_u32", [](u32 a, u32 b, u32 c) { return (a << (b & 31)) + c; });
  t.add("add_lshl_u32", [](u32 a, u32 b, u32 c) { return (a + b) << (c & 31); });
  // It shifts by four places at most, and takes a larger count for zero.
  t.add("lshl_add_u64", [](u64 a, u32 b, u64 c) { return (a << ((b & 7) > 4 ? 0 : b & 7)) + c; });
  t.add("sad_u8", [](u32 a, u32 b, u32 c) { return sum_of_distances(a, b, 8) + c; });
  t.add("sad_hi_u8", [](u32 a, u32 b, u32 c) { return (sum_of_distances(a, b, 8) << 16) + c; });
  t.add("sad_u16", [](u32 a, u32 b, u32 c) { return sum_of_distances(a, b, 16) + c; });
  t.add("sad_u32", [](u32 a, u32 b, u32 c) { return distance(a, b) + c; });
}

void add_products(VectorTable& t) {
  t.add("mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  t.add("mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  t.add("mul_hi_i32", [](i32 a, i32 b) -> u32 { return i64{a} * b >> 32; });
  t.add("mul_u32_u24", [](u32 a, u32 b) -> u32 { return u24(a) * u24(b); });
  t.add("mul_i32_i24", [](u32 a, u32 b) -> u32 { return i24(a) * i24(b); });
  t.add("mul_hi_u32_u24", [](u32 a, u32 b) -> u32 { return u24(a) * u24(b) >> 32; });
  t.add("mul_hi_i32_i24", [](u32 a, u32 b) -> u32 { return i24(a) * i24(b) >> 32; });
  t.add("mad_u32_u24", [](u32 a, u32 b, u32 c) -> u32 { return u24(a) * u24(b) + c; });
  t.add("mad_i32_i24", [](u32 a, u32 b, u32 c) -> u32 { return i24(a) * i24(b) + c; });
  t.add("mul_lo_u16", [](u16 a, u16 b) -> u16 { return u32{a} * b; });
  t.add("mad_u16 mad_i16", [](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; });
  t.add("mad_u16+clamp", [](u16 a, u16 b, u16 c) { return saturate<u16>(i64{a} * b + c); });
  t.add("mad_i16+clamp", [](i16 a, i16 b, i16 c) { return saturate<i16>(i64{a} * b + c); });
  t.add("mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32{a} * b + c; });
  t.add("mad_i32_i16", [](i16 a, i16 b, u32 c) -> u32 { return a * b + c; });
  t.add("mad_u64_u32 mad_co_u64_u32", [](u32 a, u32 b, u64 c) {
    const u64 sum = u64{a} * b + c;
    return WithCarry<u64>{sum, sum < c};
  });
  t.add("mad_i64_i32 mad_co_i64_i32", [](i32 a, i32 b, i64 c) {
    const __int128_t sum = static_cast<__int128_t>(a) * b + c;
    return WithCarry<u64>{static_cast<u64>(sum), sum < 0};
  });
}

template <unsigned kBits>
void add_dots(VectorTable& t, const std::string& stem) {
  const std::string bits = std::to_string(kBits);
  const std::string is_signed = stem + "_i32_i" + bits, is_unsigned = stem + "_u32_u" + bits;
  const auto signed_dot = [](u32 a, u32 b, u32 c) -> u32 { return dot(a, b, kBits, 3) + c; };
  t.add(is_signed, signed_dot, kDot);
  t.add(stem + "c_i32_i" + bits, signed_dot, kDot | kAccumulates);
  t.add(is_unsigned, [](u32 a, u32 b, u32 c) -> u32 { return dot(a, b, kBits, 0) + c; }, kDot);
  t.add(
      is_signed + "+clamp",
      [](u32 a, u32 b, i32 c) { return saturate<i32>(dot(a, b, kBits, 3) + c); }, kDot);
  t.add(
      is_unsigned + "+clamp",
      [](u32 a, u32 b, u32 c) { return saturate<u32>(dot(a, b, kBits, 0) + c); }, kDot);
  t.add(
      stem + "_i32_iu" + bits,
      [](u32 a, u32 b, u32 c, Parameter signs) -> u32 { return dot(a, b, kBits, signs.bits) + c; },
      kDot);
  t.add(
      stem + "_i32_iu" + bits + "+clamp",
      [](u32 a, u32 b, i32 c, Parameter signs) {
        return saturate<i32>(dot(a, b, kBits, signs.bits) + c);
      },
      kDot);
}

void add_bits(VectorTable& t) {
  t.add("mov_b32 accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32", [](u32 a) { return a; });
  t.add("mov_b64", [](u64 a) { return a; });
  t.add("mov_b16", [](u16 a) { return a; });
  t.add("cndmask_b32", [](u32 a, u32 b, bool second) { return second ? b : a; });
  t.add("cndmask_b16", [](u16 a, u16 b, bool second) { return second ? b : a; });
  t.add("not_b32", [](u32 a) { return ~a; });
  t.add("and_b32", [](u32 a, u32 b) { return a & b; });
  t.add("or_b32", [](u32 a, u32 b) { return a | b; });
  t.add("xor_b32", [](u32 a, u32 b) { return a ^ b; });
  t.add("xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  t.add("not_b16", [](u16 a) -> u16 { return ~a; });
  t.add("and_b16", [](u16 a, u16 b) -> u16 { return a & b; });
  t.add("or_b16", [](u16 a, u16 b) -> u16 { return a | b; });
  t.add("xor_b16", [](u16 a, u16 b) -> u16 { return a ^ b; });
  t.add("or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  t.add("xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  t.add("and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  t.add("bfi_b32", [](u32 a, u32 b, u32 c) { return (a & b) | (~a & c); });
  t.add("bitop3_b32",
        [](u32 a, u32 b, u32 c, Parameter table) { return truth_table(a, b, c, table.bits); });
  t.add("bitop3_b16", [](u16 a, u16 b, u16 c, Parameter table) -> u16 {
    return truth_table(a, b, c, table.bits);
  });
  t.add("perm_b32", [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  t.add("bfrev_b32", [](u32 a) { return reverse_bits(a); });
  t.add("bcnt_u32_b32", [](u32 a, u32 b) -> u32 { return std::popcount(a) + b; });
  t.add("ffbh_u32 clz_i32_u32", [](u32 a) { return leading_zeros(a); });
  t.add("ffbh_i32 cls_i32", [](i32 a) { return leading_zeros(a < 0 ? ~a : a); });
  t.add("ffbl_b32 ctz_i32_b32", [](u32 a) -> u32 { return a == 0 ? ~0U : std::countr_zero(a); });
}

void add_shifts(VectorTable& t) {
  t.add("lshlrev_b32", [](u32 n, u32 a) { return a << (n & 31); });
  t.add("lshrrev_b32", [](u32 n, u32 a) { return a >> (n & 31); });
  t.add("ashrrev_i32", [](u32 n, i32 a) { return a >> (n & 31); });
  t.add("lshlrev_b64", [](u32 n, u64 a) { return a << (n & 63); });
  t.add("lshrrev_b64", [](u32 n, u64 a) { return a >> (n & 63); });
  t.add("ashrrev_i64", [](u32 n, i64 a) { return a >> (n & 63); });
  t.add("lshlrev_b16", [](u16 n, u16 a) -> u16 { return a << (n & 15); });
  t.add("lshrrev_b16", [](u16 n, u16 a) -> u16 { return a >> (n & 15); });
  t.add("ashrrev_i16", [](u16 n, i16 a) -> u16 { return a >> (n & 15); });
  t.add("lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << (n & 31) | c; });
  t.add("alignbit_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> (n & 31); });
  t.add("alignbyte_b32",
        [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> 8 * (n & 3); });
  t.add("bfm_b32", [](u32 width, u32 n) { return ((1U << (width & 31)) - 1) << (n & 31); });
  t.add("bfe_u32",
        [](u32 a, u32 n, u32 width) { return a >> (n & 31) & ((1U << (width & 31)) - 1); });
  t.add("bfe_i32", [](i32 a, u32 n, u32 width) {
    return width & 31 ? sign_extend(a >> (n & 31), width & 31) : 0;
  });
  t.add("ashr_pk_i8_i32", [](i32 a, i32 b, u32 n) -> u16 {
    return static_cast<u8>(saturate<int8_t>(a >> (n & 31))) |
           static_cast<u8>(saturate<int8_t>(b >> (n & 31))) << 8;
  });
  t.add("ashr_pk_u8_i32", [](i32 a, i32 b, u32 n) -> u16 {
    return saturate<u8>(a >> (n & 31)) | saturate<u8>(b >> (n & 31)) << 8;
  });
}

void add_resizing(VectorTable& t) {
  t.add("cvt_i32_i16", [](i16 a) -> i32 { return a; });
  t.add("cvt_u32_u16", [](u16 a) -> u32 { return a; });
  t.add("cvt_pk_u16_u32",
        [](u32 a, u32 b) { return saturate<u16>(a) | u32{saturate<u16>(b)} << 16; });
  t.add("cvt_pk_i16_i32", [](i32 a, i32 b) {
    return static_cast<u16>(saturate<i16>(a)) | static_cast<u32>(saturate<i16>(b)) << 16;
  });
  t.add("sat_pk_u8_i16",
        [](i32 a) -> u16 { return saturate<u8>(sign_extend(a, 16)) | saturate<u8>(a >> 16) << 8; });
}

}  // namespace

void add_integer_rows(VectorTable& t) {
  add_ordering<u16>(t, "u16");
  add_ordering<i16>(t, "i16");
  add_ordering<u32>(t, "u32");
  add_ordering<i32>(t, "i32");
  add_ordering<u64>(t, "u64");
  add_ordering<i64>(t, "i64");
  add_sums(t);
  add_products(t);
  add_dots<16>(t, "dot2");
  add_dots<8>(t, "dot4");
  add_dots<4>(t, "dot8");
  add_bits(t);
  add_shifts(t);
  add_resizing(t);
}

}  // namespace rocke::emu
