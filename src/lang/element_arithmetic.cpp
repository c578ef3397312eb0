#include "lang/element_arithmetic.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "kernels/common/access.h"

namespace rocke::lang {
namespace {

using ir::Opcode;
using ir::Value;

Value negated(Value x) { return x.builder->op(Opcode::Fneg, {x}); }

Value have_other_signs(Value rest, Value b) {
  return ((rest < 0.0) & (b > 0.0)) | ((rest > 0.0) & (b < 0.0));
}

// a less the nearest multiple of b. It is exact while the type holds the quotient.
Value nearest_rest(Value a, Value b) {
  return fma(negated(a.builder->op(Opcode::Rint, {a / b})), b, a);
}

// A larger quotient is first cut down by multiples of b times a power of two, as in long division.
// For the usual operands neither loop runs.
Value exact_rest(Value a, Value b) {
  constexpr double kDigit = 0x1p16, kLargestQuotient = 0x1p20;
  ir::Builder& builder = *a.builder;
  const Value size = magnitude(b);
  const Value reach =
      select(is_finite(a) & (size > 0.0), magnitude(a) * (1 / kLargestQuotient), 0.0);
  Value divisor = size;
  builder.loop_while(
      {&divisor}, [&] { return divisor < reach; }, [&] { divisor = divisor * kDigit; });
  builder.loop_while(
      {&a, &divisor}, [&] { return divisor > size; },
      [&] {
        a = nearest_rest(a, divisor);
        divisor = divisor * (1 / kDigit);
      });
  return nearest_rest(a, b);
}

}  // namespace

// A natural a is still signed: a hash of a thread's index is known to be natural, and wraps.
Value rounded_down(Opcode op, Value a, Value b) {
  ir::Builder& builder = *a.builder;
  if (op == Opcode::Udiv || op == Opcode::Umod) {
    if (builder.constant_of(b).value_or(0) != 0) return builder.op(op, {a, b});
    const Value by_zero = equal(b, 0);
    return builder.op(op, {select(by_zero, 0, a), select(by_zero, 1, b)});
  }
  // The hardware's division is not defined for 0, nor for -1 with the least integer.
  if (const std::optional<int64_t> known = builder.constant_of(b); !known || *known == -1) {
    const Value small = builder.op(Opcode::CmpUle, {b + 1, builder.integer(1, b.type())});
    a = select(small, a * b, a);
    b = select(small, 1, b);
  }
  const Value quotient = builder.op(Opcode::Div, {a, b});
  const Value rest = a - quotient * b;
  const Value down =
      builder.op(Opcode::CmpNe, {rest, builder.zero(rest.type())}) & ((rest ^ b) < 0);
  return op == Opcode::Div ? select(down, quotient - 1, quotient) : select(down, rest + b, rest);
}

// Below 0, a // b is ~(~a // b).
Value rounded_down_by_positive(Opcode op, Value a, Value b) {
  const Value sign =
      a.builder->op(Opcode::Ashr, {a, a.builder->integer(bits(a.type().element) - 1, a.type())});
  const Value quotient = ((a ^ sign) / b) ^ sign;
  return op == Opcode::Div ? quotient : a - quotient * b;
}

Value shifted(Opcode op, Value a, Value b) {
  ir::Builder& builder = *a.builder;
  const Value last = builder.integer(bits(a.type().element) - 1, b.type());
  const Value moved = builder.op(op, {a, builder.op(Opcode::Umin, {b, last})});
  return op == Opcode::Ashr ? moved : select(builder.op(Opcode::CmpUle, {b, last}), moved, 0);
}

// One correction of a product with the rounded reciprocal gives the rounded quotient (Markstein).
// Both sides are first scaled to bring b just below 1, where neither step leaves the range.
Value quotient_by_reciprocal(Value a, Value b) {
  constexpr int kLeastExponent = 1 << 23;
  std::vector<Value> quotients;
  for (int i = 0; i < a.type().count; ++i) {
    const Value word = bitcast(slice(b, i), DType::I32);
    const Value exponent =
        max(253 * kLeastExponent - (word & 255 * kLeastExponent), kLeastExponent);
    const Value scale = bitcast(exponent | (word & INT32_MIN), DType::F32);
    const Value divisor = slice(b, i) * scale;
    const Value reciprocal = 1.0 / divisor;
    const Value dividend = slice(a, i) * scale;
    const Value first = dividend * reciprocal;
    const Value second = fma(negated(fma(first, divisor, negated(dividend))), reciprocal, first);
    // The correction of an infinity, or by one, is NaN.
    quotients.push_back(select(equal(second, second), second, first));
  }
  return ir::pack(quotients);
}

Value floored_quotient(Value a, Value b) {
  const Value quotient = a.builder->op(Opcode::Floor, {a / b});
  // The division may have rounded up to a whole number.
  const Value rest = select(equal(quotient, 0.0), a, fma(negated(quotient), b, a));
  return select(equal(magnitude(a), HUGE_VAL) & (magnitude(b) > 0.0), std::nan(""),
                select(have_other_signs(rest, b) & is_finite(quotient), quotient - 1.0, quotient));
}

Value floored_remainder(Value a, Value b) {
  const DType dtype = a.type().element;
  if (bits(dtype) < 32)
    return convert(floored_remainder(convert(a, DType::F32), convert(b, DType::F32)), dtype);
  std::vector<Value> rests;
  for (int i = 0; i < a.type().count; ++i) rests.push_back(exact_rest(slice(a, i), slice(b, i)));
  const Value rest = select(magnitude(a) < magnitude(b), a, ir::pack(rests));
  return a.builder->op(Opcode::Copysign, {select(have_other_signs(rest, b), rest + b, rest), b});
}

Value whole_power(double base, Value exponent, DType dtype) {
  ir::Builder& builder = *exponent.builder;
  const Value one = builder.real(1, exponent.type().with_element(dtype));
  const Value count = max(exponent, 0 - exponent);
  const double most = dtype == DType::F64 ? DBL_MAX : FLT_MAX;
  Value product = one;
  int bit = 0;
  const int last = std::abs(base) == 1 ? 0 : bits(exponent.type().element) - 1;
  for (double factor = std::abs(base); bit < last && factor > 0 && factor <= most;
       factor *= factor, ++bit)
    product = product * select(equal(count >> bit & 1, 0), one, factor);
  if (bit > 0)
    product = select(equal(count >> bit, 0), product, std::abs(base) > 1 ? HUGE_VAL : 0.0);
  if (base < 0) product = product * select(equal(count & 1, 0), one, -1.0);
  return select(exponent < 0, one / product, product);
}

Value convert_from(DType from, Value x, DType to) {
  const auto by = [&](Opcode code, DType element) {
    return x.builder->op(code, {x}, {}, x.type().with_element(element));
  };
  const DType held = is_unsigned(to) ? bits_type(to) : to;
  // Through f32, since two are then narrowed at once. NVIDIA's direct conversion is also slower.
  if (is_integer(from) && from != DType::I1 && to == DType::F16)
    return convert(convert_from(from, x, DType::F32), to);
  if (is_unsigned(from) && is_float(to))
    return convert(by(Opcode::Uitofp, to > DType::F64 ? DType::F32 : to), to);
  if (is_unsigned(from) && bits(to) > bits(from)) return by(Opcode::Zext, held);
  if (is_float(from) && is_unsigned(to)) {
    if (from > DType::F64) x = convert(x, DType::F32);
    return by(Opcode::Fptoui, held);
  }
  return convert(x, held);
}

}  // namespace rocke::lang
