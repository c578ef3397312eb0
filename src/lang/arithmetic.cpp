#include "lang/arithmetic.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"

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

// Always signed: a hash of a thread's index is known to be natural, and wraps all the same.
Value rounded_down(Opcode op, Value a, Value b) {
  ir::Builder& builder = *a.builder;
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

Value shifted(Opcode op, Value a, Value b) {
  ir::Builder& builder = *a.builder;
  const Value last = builder.integer(bits(a.type().element) - 1, b.type());
  const Value moved = builder.op(op, {a, builder.op(Opcode::Umin, {b, last})});
  return op == Opcode::Ashr ? moved : select(builder.op(Opcode::CmpUle, {b, last}), moved, 0);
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

}  // namespace rocke::lang
