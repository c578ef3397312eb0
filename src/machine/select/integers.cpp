#include "machine/select/integers.h"

#include <algorithm>
#include <bit>

#include "passes/fold.h"

namespace rocke::machine {
namespace {

using enum ir::Opcode;

struct Row {
  ir::Opcode op;
  std::string_view scalar, vector;
  bool commutes;
};

// The vector shifts take the distance first.
constexpr auto kRows = std::to_array<Row>({
    {Add, "s_add_i32", "v_add_u32", true},
    {Sub, "s_sub_i32", "v_sub_u32", false},
    {Mul, "s_mul_i32", "v_mul_lo_u32", true},
    {MulHi, "s_mul_hi_u32", "v_mul_hi_u32", true},
    {And, "s_and_b32", "v_and_b32", true},
    {Or, "s_or_b32", "v_or_b32", true},
    {Xor, "s_xor_b32", "v_xor_b32", true},
    {Shl, "s_lshl_b32", "v_lshlrev_b32", false},
    {Lshr, "s_lshr_b32", "v_lshrrev_b32", false},
    {Ashr, "s_ashr_i32", "v_ashrrev_i32", false},
    {Smin, "s_min_i32", "v_min_i32", true},
    {Smax, "s_max_i32", "v_max_i32", true},
    {Umin, "s_min_u32", "v_min_u32", true},
    {Umax, "s_max_u32", "v_max_u32", true},
});

// In the order of Relation.
constexpr auto kRelations =
    std::to_array<std::string_view>({"eq_u32", "ne_u32", "lt_i32", "le_i32", "gt_i32", "ge_i32",
                                     "lt_u32", "le_u32", "gt_u32", "ge_u32"});

const Row& row_of(ir::Opcode op) { return *std::ranges::find(kRows, op, &Row::op); }
bool is_shift(ir::Opcode op) { return op == Shl || op == Lshr || op == Ashr; }
uint32_t bits_of(const Operand& constant) { return static_cast<uint32_t>(constant.value); }

int64_t evaluate(ir::Opcode op, uint32_t a, uint32_t b) {
  if (op == MulHi) return static_cast<int64_t>(uint64_t{a} * b >> 32);
  if (is_shift(op)) b %= 32;
  return fold_integers(op, static_cast<int32_t>(a), static_cast<int32_t>(b), 32).value_or(0);
}

}  // namespace

bool is_binary(ir::Opcode op) { return std::ranges::count(kRows, op, &Row::op) > 0; }
bool is_min_or_max(ir::Opcode op) { return op == Smin || op == Smax || op == Umin || op == Umax; }

// Nothing unless `b` is a constant that makes it simpler.
Operand Integers::fold(ir::Opcode op, Operand a, Operand b) {
  if (!b.is_integer()) return {};
  if (a.is_integer()) return number(evaluate(op, bits_of(a), bits_of(b)));
  if (b.value == 0 && !is_min_or_max(op)) return op == Mul || op == MulHi || op == And ? b : a;
  if (b.value == -1 && op == And) return a;
  if (op == Sub) return apply(Add, a, -b.value);
  if (!std::has_single_bit(bits_of(b))) return {};
  const int log = std::countr_zero(bits_of(b));
  if (op == MulHi) return log == 0 ? number(0) : apply(Lshr, a, 32 - log);
  return op == Mul ? apply(Shl, a, log) : Operand();
}

Operand Integers::apply(ir::Opcode op, Operand a, Operand b) {
  const Row& row = row_of(op);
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
    return combine(relation == Eq ? And : Or, low, compare(relation, a.high, b.high));
  }
  // Lt and Le have the strict form Lt, and so on; the low words have no sign.
  const auto index = static_cast<int>(relation);
  const Operand decided = compare(static_cast<Relation>(index & ~1), a.high, b.high);
  const Operand tied = compare(Eq, a.high, b.high);
  const Operand low =
      compare(static_cast<Relation>(relation < Ult ? index + 4 : index), a.low, b.low);
  return combine(Or, decided, combine(And, tied, low));
}

Operand Integers::combine(ir::Opcode op, Operand a, Operand b) {
  if (a.is_integer()) std::swap(a, b);
  if (a.is_integer() || (b.is_integer() && (op != Xor || b.value == 0)))
    return op == Or && b.value != 0 ? b : fold(op, a, b);
  const std::string_view stem = op == And ? "s_and" : op == Or ? "s_or" : "s_xor";
  const Operand mask = e_.scalar(e_.kernel.for_masks(stem), {a, b}, a.count);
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
  if (a.is_integer() && b.is_integer() && !is_small_integer(a)) a = e_.in_sgpr(a);
  const Operand result = e_.fresh(File::Sgpr);
  e_.together({{test(condition), e_.kernel.make("s_cselect_b32", {result, a, b})}});
  return result;
}

Operand Integers::field(Operand word, int first, int bits, bool is_signed) {
  if (first + bits == 32) return apply(is_signed ? Ashr : Lshr, word, first);
  if (!is_signed && first == 0) return apply(And, word, (1 << bits) - 1);
  if (!is_scalar(word))
    return e_.vector(is_signed ? "v_bfe_i32" : "v_bfe_u32", {word, number(first), number(bits)});
  return field(apply(Shl, word, 32 - first - bits), 32 - bits, bits, is_signed);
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
  return apply(Umin,
               is_scalar(word) ? e_.scalar(leading ? "s_flbit_i32_b32" : "s_ff1_i32_b32", {word})
                               : e_.vector(leading ? "v_ffbh_u32" : "v_ffbl_b32", {word}),
               32);
}

Operand Integers::count_zeros(Pair pair, bool leading) {
  if (!leading) std::swap(pair.low, pair.high);
  const Operand first = count_zeros(pair.high, leading);
  const Operand both = apply(Add, count_zeros(pair.low, leading), 32);
  return select(compare(Relation::Eq, pair.high, number(0)), both, first);
}

Pair Integers::carry_chain(bool subtract, Pair a, Pair b) {
  if (!subtract && a.low == number(0)) std::swap(a, b);
  if (b.low == number(0)) return {a.low, apply(subtract ? Sub : Add, a.high, b.high)};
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

Pair Integers::shift(ir::Opcode op, Pair a, Operand by) {
  if (by.is_integer()) by = number(by.value & 63);
  if (by == number(0)) return a;
  if (by.is_integer() && by.value >= 32) {
    if (op == Shl) return {number(0), apply(Shl, a.low, by.value - 32)};
    return {apply(op, a.high, by.value - 32), widen(a.high, op == Ashr).high};
  }
  if (by.is_integer() && op == Shl && a.high == number(0))
    return {apply(Shl, a.low, by), apply(Lshr, a.low, 32 - by.value)};
  const Row& row = row_of(op);
  const auto wide = [](std::string_view name) {
    return std::string(name.substr(0, name.size() - 2)) + "64";
  };
  const Operand source = joined(a);
  const Operand result = is_scalar(source) && is_scalar(by)
                             ? e_.scalar(wide(row.scalar), {source, by}, 2)
                             : e_.vector(wide(row.vector), {by, source}, 2);
  return {result.part(0), result.part(1)};
}

Pair Integers::apply(ir::Opcode op, Pair a, Pair b) {
  if (is_shift(op)) return shift(op, a, b.low);
  if (op == Add || op == Sub) return carry_chain(op == Sub, a, b);
  if (is_min_or_max(op)) {
    const Operand less = compare(op == Smin || op == Smax ? Relation::Lt : Relation::Ult, a, b);
    return op == Smin || op == Umin ? select(less, a, b) : select(less, b, a);
  }
  if (op != Mul) return {apply(op, a.low, b.low), apply(op, a.high, b.high)};
  if (b.high == number(0) && b.low.is_integer() && std::has_single_bit(bits_of(b.low)))
    return shift(Shl, a, number(std::countr_zero(bits_of(b.low))));
  Operand high = apply(MulHi, a.low, b.low);
  high = apply(Add, high, apply(Mul, a.low, b.high));
  high = apply(Add, high, apply(Mul, a.high, b.low));
  return {apply(Mul, a.low, b.low), high};
}

// Granlund and Montgomery's multiplication, with a 32-bit reciprocal if one is exact enough.
Operand Integers::divide_by_constant(Operand a, uint32_t divisor) {
  if (std::has_single_bit(divisor)) return apply(Lshr, a, std::countr_zero(divisor));
  const int length = std::bit_width(divisor);
  const uint64_t power = uint64_t{1} << (31 + length), above = power / divisor + 1;
  if (above * divisor - power <= power >> 32)
    return apply(Lshr, apply(MulHi, a, static_cast<int64_t>(above)), length - 1);
  const uint64_t reciprocal = (((uint64_t{1} << length) - divisor) << 32) / divisor + 1;
  const Operand high = apply(MulHi, a, static_cast<int64_t>(reciprocal));
  return apply(Lshr, apply(Add, apply(Lshr, apply(Sub, a, high), 1), high), length - 1);
}

std::array<Operand, 2> Integers::divide_unsigned(Operand a, Operand b) {
  if (b.is_integer() && b.value != 0) {
    const Operand quotient = divide_by_constant(a, bits_of(b));
    return {quotient, std::has_single_bit(bits_of(b)) ? apply(And, a, b.value - 1)
                                                      : apply(Sub, a, apply(Mul, quotient, b))};
  }
  // A float estimate of 2^32 / b from below, and one step of Newton's method, leave the quotient
  // short by two at most.
  const Operand estimate = e_.vector("v_rcp_iflag_f32", {e_.vector("v_cvt_f32_u32", {b})});
  Operand inverse =
      e_.vector("v_cvt_u32_f32", {e_.vector("v_mul_f32", {number(0x4f7ffffe), estimate})});
  if (is_scalar(b)) inverse = e_.in_sgpr(inverse);
  inverse =
      apply(Add, inverse, apply(MulHi, inverse, apply(Mul, apply(Sub, number(0), b), inverse)));
  Operand quotient = apply(MulHi, a, inverse);
  Operand remainder = apply(Sub, a, apply(Mul, quotient, b));
  for (int round = 0; round < 2; ++round) {
    const Operand next = apply(Add, quotient, 1), rest = apply(Sub, remainder, b);
    const Operand more = compare(Relation::Uge, remainder, b);
    quotient = select(more, next, quotient);
    remainder = select(more, rest, remainder);
  }
  return {quotient, remainder};
}

std::array<Operand, 2> Integers::divide(Operand a, Operand b, bool is_signed) {
  if (!is_signed) return divide_unsigned(a, b);
  const Operand sign_a = apply(Ashr, a, 31), sign_b = apply(Ashr, b, 31);
  if (b.is_integer() && b.value > 1 && std::has_single_bit(bits_of(b))) {
    const int log = std::countr_zero(bits_of(b));
    const Operand biased =
        apply(Add, a, log == 1 ? apply(Lshr, a, 31) : apply(Lshr, sign_a, 32 - log));
    return {apply(Ashr, biased, log), apply(Sub, a, apply(And, biased, -b.value))};
  }
  const auto with_sign = [&](Operand x, Operand sign) {
    return apply(Sub, apply(Xor, x, sign), sign);
  };
  const Operand dividend = with_sign(a, sign_a);
  const auto [quotient, remainder] = divide_unsigned(dividend, with_sign(b, sign_b));
  return {with_sign(quotient, apply(Xor, sign_a, sign_b)), with_sign(remainder, sign_a)};
}

// One bit of the quotient in each round of a loop. The dividend shifts out as the quotient shifts
// in.
std::array<Pair, 2> Integers::divide_unsigned(Pair a, Pair b) {
  const auto constant = [](int64_t value) { return Pair{number(value), number(value >> 32)}; };
  if (const uint64_t divisor = uint64_t{bits_of(b.high)} << 32 | bits_of(b.low);
      b.low.is_integer() && b.high.is_integer() && std::has_single_bit(divisor))
    return {shift(Lshr, a, number(std::countr_zero(divisor))),
            apply(And, a, constant(static_cast<int64_t>(divisor - 1)))};
  const bool scalar =
      is_scalar(a.low) && is_scalar(a.high) && is_scalar(b.low) && is_scalar(b.high);
  const Operand state = e_.fresh(scalar ? File::Sgpr : File::Vgpr, 4), index = e_.fresh(File::Sgpr);
  const Pair quotient = {state.part(0), state.part(1)}, remainder = {state.part(2), state.part(3)};
  e_.copy(state, {{a.low, a.high, number(0), number(0)}});
  e_.open(true);
  e_.claim(state);
  Pair rest = shift(Shl, remainder, number(1));
  rest.low = apply(Or, rest.low, apply(Lshr, quotient.high, 31));
  const Operand overflowed = compare(Relation::Lt, remainder.high, number(0));
  const Operand fits = combine(Or, overflowed, compare(Relation::Uge, rest, b));
  Pair bits = shift(Shl, quotient, number(1));
  bits.low = apply(Or, bits.low, select(fits, number(1), number(0)));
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
    return carry_chain(true, apply(Xor, x, Pair{sign, sign}), {sign, sign});
  };
  const Operand sign_a = apply(Ashr, a.high, 31), sign_b = apply(Ashr, b.high, 31);
  const Pair dividend = with_sign(a, sign_a);
  const auto [quotient, remainder] = divide_unsigned(dividend, with_sign(b, sign_b));
  return {with_sign(quotient, apply(Xor, sign_a, sign_b)), with_sign(remainder, sign_a)};
}

}  // namespace rocke::machine
