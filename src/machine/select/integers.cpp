#include "machine/select/integers.h"

#include <algorithm>
#include <bit>

namespace rocke::machine {
namespace {

struct Row {
  std::string_view scalar, vector;
  bool commutes;
};

// In the order of Binary. The vector shifts take the distance first.
constexpr auto kRows = std::to_array<Row>({
    {"s_add_i32", "v_add_u32", true},
    {"s_sub_i32", "v_sub_u32", false},
    {"s_mul_i32", "v_mul_lo_u32", true},
    {"s_mul_hi_u32", "v_mul_hi_u32", true},
    {"s_and_b32", "v_and_b32", true},
    {"s_or_b32", "v_or_b32", true},
    {"s_xor_b32", "v_xor_b32", true},
    {"s_lshl_b32", "v_lshlrev_b32", false},
    {"s_lshr_b32", "v_lshrrev_b32", false},
    {"s_ashr_i32", "v_ashrrev_i32", false},
    {"s_min_i32", "v_min_i32", true},
    {"s_max_i32", "v_max_i32", true},
    {"s_min_u32", "v_min_u32", true},
    {"s_max_u32", "v_max_u32", true},
});

// In the order of Relation.
constexpr auto kRelations =
    std::to_array<std::string_view>({"eq_u32", "ne_u32", "lt_i32", "le_i32", "gt_i32", "ge_i32",
                                     "lt_u32", "le_u32", "gt_u32", "ge_u32"});

bool is_shift(Binary op) { return op >= Binary::Shl && op <= Binary::Ashr; }
uint32_t bits_of(const Operand& constant) { return static_cast<uint32_t>(constant.value); }

int64_t evaluate(Binary op, uint32_t a, uint32_t b) {
  const auto x = static_cast<int32_t>(a), y = static_cast<int32_t>(b);
  const std::array<int64_t, kRows.size()> results = {
      a + b,          a - b,         a * b,          static_cast<int64_t>(uint64_t{a} * b >> 32),
      a & b,          a | b,         a ^ b,          a << b % 32,
      a >> b % 32,    x >> b % 32,   std::min(x, y), std::max(x, y),
      std::min(a, b), std::max(a, b)};
  return results[static_cast<size_t>(op)];
}

}  // namespace

// Nothing unless `b` is a constant that makes it simpler.
Operand Integers::fold(Binary op, Operand a, Operand b) {
  if (!b.is_integer()) return {};
  if (a.is_integer()) return number(evaluate(op, bits_of(a), bits_of(b)));
  if (b.value == 0 && op <= Binary::Ashr) return op >= Binary::Mul && op <= Binary::And ? b : a;
  if (b.value == -1 && op == Binary::And) return a;
  if (op == Binary::Sub) return apply(Binary::Add, a, -b.value);
  if (!std::has_single_bit(bits_of(b))) return {};
  const int log = std::countr_zero(bits_of(b));
  if (op == Binary::MulHigh) return log == 0 ? number(0) : apply(Binary::Lshr, a, 32 - log);
  return op == Binary::Mul ? apply(Binary::Shl, a, log) : Operand();
}

Operand Integers::apply(Binary op, Operand a, Operand b) {
  const Row& row = kRows[static_cast<size_t>(op)];
  if (row.commutes && a.is_integer()) std::swap(a, b);
  if (const Operand folded = fold(op, a, b)) return folded;
  if (is_scalar(a) && is_scalar(b)) return e_.scalar(row.scalar, {a, b});
  if (is_shift(op) || (row.commutes && is_scalar(b))) std::swap(a, b);
  return e_.vector(row.vector, {a, b});
}

Operand Integers::compare(Relation relation, Operand a, Operand b) {
  const std::string_view name = kRelations[static_cast<size_t>(relation)];
  if (!is_scalar(a) || !is_scalar(b)) return e_.compare("v_cmp_" + std::string(name), a, b);
  if (a.is_integer() && b.is_integer()) a = e_.in_sgpr(a);
  return mask_of(e_.kernel.make(
      relation == Relation::Ne ? "s_cmp_lg_u32" : "s_cmp_" + std::string(name), {a, b}));
}

Operand Integers::mask_of(const Instruction& test) {
  const Operand mask = e_.fresh_mask();
  e_.together(
      {{test, e_.kernel.make(e_.kernel.for_masks("s_cselect"), {mask, number(-1), number(0)})}});
  scalar_tests_.emplace(mask.id, test);
  return mask;
}

Operand Integers::compare(Relation relation, Pair a, Pair b) {
  using enum Relation;
  if (relation <= Ne) {
    if (a.high == b.high) return compare(relation, a.low, b.low);
    if (is_scalar(a.low) && is_scalar(a.high) && b.low == number(0) && b.high == number(0))
      return mask_of(
          e_.kernel.make(relation == Eq ? "s_cmp_eq_u64" : "s_cmp_lg_u64", {joined(a), b.low}));
    const Operand low = compare(relation, a.low, b.low);
    return combine(relation == Eq ? Binary::And : Binary::Or, low,
                   compare(relation, a.high, b.high));
  }
  // Lt and Le have the strict form Lt, and so on; the low words have no sign.
  const auto index = static_cast<int>(relation);
  const Operand decided = compare(static_cast<Relation>(index & ~1), a.high, b.high);
  const Operand tied = compare(Eq, a.high, b.high);
  const Operand low =
      compare(static_cast<Relation>(relation < Ult ? index + 4 : index), a.low, b.low);
  return combine(Binary::Or, decided, combine(Binary::And, tied, low));
}

Operand Integers::combine(Binary op, Operand a, Operand b) {
  if (a.is_integer()) std::swap(a, b);
  if (a.is_integer() || (b.is_integer() && (op != Binary::Xor || b.value == 0)))
    return op == Binary::Or && b.value != 0 ? b : fold(op, a, b);
  const Operand mask = e_.scalar(e_.kernel.for_masks(op == Binary::And  ? "s_and"
                                                     : op == Binary::Or ? "s_or"
                                                                        : "s_xor"),
                                 {a, b}, a.count);
  if (scalar_tests_.contains(a.id) && (b.is_integer() || scalar_tests_.contains(b.id)))
    scalar_tests_.emplace(mask.id, e_.kernel.make("s_cmp_lg_u32", {mask.part(0), number(0)}));
  return mask;
}

Instruction Integers::test(Operand condition) {
  if (condition.is_register() && scalar_tests_.contains(condition.id))
    return scalar_tests_.at(condition.id);
  return e_.kernel.make(e_.kernel.for_masks("s_and"),
                        {e_.fresh_mask(), condition, e_.kernel.exec()});
}

Operand Integers::select(Operand condition, Operand a, Operand b) {
  if (condition.is_integer() || a == b) return condition.value != 0 ? a : b;
  if (!is_scalar(a) || !is_scalar(b) || !scalar_tests_.contains(condition.id))
    return e_.vector("v_cndmask_b32", {b, a, condition});
  if (a.is_integer() && b.is_integer() && (a.value < -16 || a.value > 64)) a = e_.in_sgpr(a);
  const Operand result = e_.fresh(File::Sgpr);
  e_.together({{test(condition), e_.kernel.make("s_cselect_b32", {result, a, b})}});
  return result;
}

Operand Integers::field(Operand word, int first, int bits, bool is_signed) {
  if (first + bits == 32) return apply(is_signed ? Binary::Ashr : Binary::Lshr, word, first);
  if (!is_signed && first == 0) return apply(Binary::And, word, (1 << bits) - 1);
  if (!is_scalar(word))
    return e_.vector(is_signed ? "v_bfe_i32" : "v_bfe_u32", {word, number(first), number(bits)});
  return field(apply(Binary::Shl, word, 32 - first - bits), 32 - bits, bits, is_signed);
}

Operand Integers::joined(Pair pair) {
  return e_.range({{pair.low, pair.high}},
                  is_scalar(pair.low) && is_scalar(pair.high) ? File::Sgpr : File::Vgpr);
}

Operand Integers::popcount(Operand word) {
  return is_scalar(word) ? e_.scalar("s_bcnt1_i32_b32", {word})
                         : e_.vector("v_bcnt_u32_b32", {word, number(0)});
}

Operand Integers::count_zeros(Operand word, bool leading) {
  return apply(Binary::Umin,
               is_scalar(word) ? e_.scalar(leading ? "s_flbit_i32_b32" : "s_ff1_i32_b32", {word})
                               : e_.vector(leading ? "v_ffbh_u32" : "v_ffbl_b32", {word}),
               32);
}

Operand Integers::count_zeros(Pair pair, bool leading) {
  if (!leading) std::swap(pair.low, pair.high);
  const Operand first = count_zeros(pair.high, leading);
  const Operand both = apply(Binary::Add, count_zeros(pair.low, leading), 32);
  return select(compare(Relation::Eq, pair.high, number(0)), both, first);
}

Pair Integers::carry_chain(bool subtract, Pair a, Pair b) {
  if (!subtract && a.low == number(0)) std::swap(a, b);
  if (b.low == number(0))
    return {a.low, apply(subtract ? Binary::Sub : Binary::Add, a.high, b.high)};
  const bool scalar =
      is_scalar(a.low) && is_scalar(a.high) && is_scalar(b.low) && is_scalar(b.high);
  const Operand sum = e_.fresh(scalar ? File::Sgpr : File::Vgpr, 2);
  if (scalar) {
    for (const auto half : {&Pair::low, &Pair::high})
      if ((a.*half).is_integer() && (b.*half).is_integer() && a.*half != number(0))
        a.*half = e_.in_sgpr(a.*half);
    e_.together(
        {{e_.kernel.make(subtract ? "s_sub_u32" : "s_add_u32", {sum.part(0), a.low, b.low}),
          e_.kernel.make(subtract ? "s_subb_u32" : "s_addc_u32", {sum.part(1), a.high, b.high})}});
  } else {
    const Operand carry = e_.fresh_mask(), unused = e_.fresh_mask();
    const CodeRules& rules = e_.kernel.rules();
    const std::string_view second = subtract ? rules.subtract_borrow : rules.add_carry;
    e_.together({{e_.legal(subtract ? "v_sub_co_u32" : "v_add_co_u32",
                           {sum.part(0), carry, a.low, b.low}, 2),
                  e_.legal(second, {sum.part(1), unused, a.high, b.high, carry}, 2, {}, 4)}});
  }
  return {sum.part(0), sum.part(1)};
}

Pair Integers::shift(Binary op, Pair a, Operand by) {
  if (by.is_integer()) by = number(by.value & 63);
  if (by == number(0)) return a;
  if (by.is_integer() && by.value >= 32) {
    if (op == Binary::Shl) return {number(0), apply(Binary::Shl, a.low, by.value - 32)};
    return {apply(op, a.high, by.value - 32), widen(a.high, op == Binary::Ashr).high};
  }
  if (by.is_integer() && op == Binary::Shl && a.high == number(0))
    return {apply(Binary::Shl, a.low, by), apply(Binary::Lshr, a.low, 32 - by.value)};
  const Row& row = kRows[static_cast<size_t>(op)];
  const auto wide = [](std::string_view name) {
    return std::string(name.substr(0, name.size() - 2)) + "64";
  };
  const Operand source = joined(a);
  const Operand result = is_scalar(source) && is_scalar(by)
                             ? e_.scalar(wide(row.scalar), {source, by}, 2)
                             : e_.vector(wide(row.vector), {by, source}, 2);
  return {result.part(0), result.part(1)};
}

Pair Integers::apply(Binary op, Pair a, Pair b) {
  if (is_shift(op)) return shift(op, a, b.low);
  if (op == Binary::Add || op == Binary::Sub) return carry_chain(op == Binary::Sub, a, b);
  if (op >= Binary::Smin) {
    const Operand less = compare(op <= Binary::Smax ? Relation::Lt : Relation::Ult, a, b);
    return op == Binary::Smin || op == Binary::Umin ? select(less, a, b) : select(less, b, a);
  }
  if (op != Binary::Mul) return {apply(op, a.low, b.low), apply(op, a.high, b.high)};
  if (b.high == number(0) && b.low.is_integer() && std::has_single_bit(bits_of(b.low)))
    return shift(Binary::Shl, a, number(std::countr_zero(bits_of(b.low))));
  Operand high = apply(Binary::MulHigh, a.low, b.low);
  high = apply(Binary::Add, high, apply(Binary::Mul, a.low, b.high));
  high = apply(Binary::Add, high, apply(Binary::Mul, a.high, b.low));
  return {apply(Binary::Mul, a.low, b.low), high};
}

// Granlund and Montgomery's multiplication, with a 32-bit reciprocal if one is exact enough.
Operand Integers::divide_by_constant(Operand a, uint32_t divisor) {
  if (std::has_single_bit(divisor)) return apply(Binary::Lshr, a, std::countr_zero(divisor));
  const int length = std::bit_width(divisor);
  const uint64_t power = uint64_t{1} << (31 + length), above = power / divisor + 1;
  if (above * divisor - power <= power >> 32)
    return apply(Binary::Lshr, apply(Binary::MulHigh, a, static_cast<int64_t>(above)), length - 1);
  const uint64_t reciprocal = (((uint64_t{1} << length) - divisor) << 32) / divisor + 1;
  const Operand high = apply(Binary::MulHigh, a, static_cast<int64_t>(reciprocal));
  return apply(Binary::Lshr,
               apply(Binary::Add, apply(Binary::Lshr, apply(Binary::Sub, a, high), 1), high),
               length - 1);
}

std::array<Operand, 2> Integers::divide_unsigned(Operand a, Operand b) {
  if (b.is_integer() && b.value != 0) {
    const Operand quotient = divide_by_constant(a, bits_of(b));
    return {quotient, std::has_single_bit(bits_of(b))
                          ? apply(Binary::And, a, b.value - 1)
                          : apply(Binary::Sub, a, apply(Binary::Mul, quotient, b))};
  }
  // A float estimate of 2^32 / b from below, and one step of Newton's method, leave the quotient
  // short by two at most.
  const Operand estimate = e_.vector("v_rcp_iflag_f32", {e_.vector("v_cvt_f32_u32", {b})});
  Operand inverse =
      e_.vector("v_cvt_u32_f32", {e_.vector("v_mul_f32", {number(0x4f7ffffe), estimate})});
  if (is_scalar(b)) inverse = e_.in_sgpr(inverse);
  inverse = apply(Binary::Add, inverse,
                  apply(Binary::MulHigh, inverse,
                        apply(Binary::Mul, apply(Binary::Sub, number(0), b), inverse)));
  Operand quotient = apply(Binary::MulHigh, a, inverse);
  Operand remainder = apply(Binary::Sub, a, apply(Binary::Mul, quotient, b));
  for (int round = 0; round < 2; ++round) {
    const Operand next = apply(Binary::Add, quotient, 1), rest = apply(Binary::Sub, remainder, b);
    const Operand more = compare(Relation::Uge, remainder, b);
    quotient = select(more, next, quotient);
    remainder = select(more, rest, remainder);
  }
  return {quotient, remainder};
}

std::array<Operand, 2> Integers::divide(Operand a, Operand b, bool is_signed) {
  if (!is_signed) return divide_unsigned(a, b);
  const Operand sign_a = apply(Binary::Ashr, a, 31), sign_b = apply(Binary::Ashr, b, 31);
  if (b.is_integer() && b.value > 1 && std::has_single_bit(bits_of(b))) {
    const int log = std::countr_zero(bits_of(b));
    const Operand biased =
        apply(Binary::Add, a,
              log == 1 ? apply(Binary::Lshr, a, 31) : apply(Binary::Lshr, sign_a, 32 - log));
    return {apply(Binary::Ashr, biased, log),
            apply(Binary::Sub, a, apply(Binary::And, biased, -b.value))};
  }
  const auto with_sign = [&](Operand x, Operand sign) {
    return apply(Binary::Sub, apply(Binary::Xor, x, sign), sign);
  };
  const Operand dividend = with_sign(a, sign_a);
  const auto [quotient, remainder] = divide_unsigned(dividend, with_sign(b, sign_b));
  return {with_sign(quotient, apply(Binary::Xor, sign_a, sign_b)), with_sign(remainder, sign_a)};
}

// One bit of the quotient in each round of a loop. The dividend shifts out as the quotient shifts
// in.
std::array<Pair, 2> Integers::divide_unsigned(Pair a, Pair b) {
  const auto constant = [](int64_t value) { return Pair{number(value), number(value >> 32)}; };
  if (const uint64_t divisor = uint64_t{bits_of(b.high)} << 32 | bits_of(b.low);
      b.low.is_integer() && b.high.is_integer() && std::has_single_bit(divisor))
    return {shift(Binary::Lshr, a, number(std::countr_zero(divisor))),
            apply(Binary::And, a, constant(static_cast<int64_t>(divisor - 1)))};
  const bool scalar =
      is_scalar(a.low) && is_scalar(a.high) && is_scalar(b.low) && is_scalar(b.high);
  const Operand state = e_.fresh(scalar ? File::Sgpr : File::Vgpr, 4), index = e_.fresh(File::Sgpr);
  const Pair quotient = {state.part(0), state.part(1)}, remainder = {state.part(2), state.part(3)};
  e_.copy(state, {{a.low, a.high, number(0), number(0)}});
  e_.open(true);
  e_.claim(state);
  Pair rest = shift(Binary::Shl, remainder, number(1));
  rest.low = apply(Binary::Or, rest.low, apply(Binary::Lshr, quotient.high, 31));
  const Operand overflowed = compare(Relation::Lt, remainder.high, number(0));
  const Operand fits = combine(Binary::Or, overflowed, compare(Relation::Uge, rest, b));
  Pair bits = shift(Binary::Shl, quotient, number(1));
  bits.low = apply(Binary::Or, bits.low, select(fits, number(1), number(0)));
  rest = select(fits, carry_chain(true, rest, b), rest);
  e_.copy(state, {{bits.low, bits.high, rest.low, rest.high}});
  const Code body = e_.close();
  e_.claim(state);
  e_.mark(Instruction::Kind::For, {index, number(0), number(64), number(1)});
  e_.append(body);
  e_.mark(Instruction::Kind::End);
  return {quotient, remainder};
}

std::array<Pair, 2> Integers::divide(Pair a, Pair b, bool is_signed) {
  if (!is_signed) return divide_unsigned(a, b);
  const auto with_sign = [&](Pair x, Operand sign) {
    return carry_chain(true, apply(Binary::Xor, x, Pair{sign, sign}), {sign, sign});
  };
  const Operand sign_a = apply(Binary::Ashr, a.high, 31), sign_b = apply(Binary::Ashr, b.high, 31);
  const Pair dividend = with_sign(a, sign_a);
  const auto [quotient, remainder] = divide_unsigned(dividend, with_sign(b, sign_b));
  return {with_sign(quotient, apply(Binary::Xor, sign_a, sign_b)), with_sign(remainder, sign_a)};
}

}  // namespace rocke::machine
