#include "ir/math.h"

#include <cfloat>
#include <cmath>
#include <numbers>

#include "ir/arithmetic.h"

namespace rocke::ir {
namespace {

using std::numbers::log2e;

Value with_sign_of(Value size, Value x) { return x.builder->op(Opcode::Copysign, {size, x}); }

// x / (2 pi) less the nearest whole number. The factor is in two parts, so large x loses nothing.
Value turns(Value x) {
  constexpr double kFactor = 0.5 * std::numbers::inv_pi;
  constexpr double kHigh = static_cast<float>(kFactor);
  const Value whole = x.builder->op(Opcode::Rint, {x * kHigh});
  return fma(x, kFactor - kHigh, fma(x, kHigh, x.builder->op(Opcode::Fneg, {whole})));
}

}  // namespace

Value each(Opcode op, Value x) {
  std::vector<Value> results;
  for (int i = 0; i < x.type().count; ++i) results.push_back(x.builder->op(op, {slice(x, i)}));
  return pack(results);
}

Value magnitude(Value x) { return x.builder->op(Opcode::Fabs, {x}); }
Value is_finite(Value x) { return magnitude(x) < HUGE_VAL; }

Value is_not_finite(Value x) { return is_finite(x) ^ 1; }

Value exp2(Value x) {
  const Value low = x < -125.0;
  const Value power = each(Opcode::Exp2, select(low, x + 64.0, x));
  return select(low, power * 0x1p-64, power);
}

Value log2(Value x) {
  const Value low = x < double{FLT_MIN};
  const Value logarithm = each(Opcode::Log2, select(low, x * 0x1p32, x));
  return select(low, logarithm - 32.0, logarithm);
}

Value rsqrt(Value x) {
  const Value low = x < double{FLT_MIN};
  const Value inverse = each(Opcode::Rsqrt, select(low, x * 0x1p32, x));
  return select(low, inverse * 0x1p16, inverse);
}

Value exp(Value x) { return exp2(x * log2e); }
Value exp_ftz(Value x) { return each(Opcode::Exp2, x * log2e); }
Value log(Value x) { return log2(x) * std::numbers::ln2; }
Value sin(Value x) { return select(magnitude(x) < 0x1p-12, x, each(Opcode::SinTurns, turns(x))); }
Value cos(Value x) { return each(Opcode::CosTurns, turns(x)); }

// With r = 2^(-|power| / 2), it is x / (1 + r r) or x r r / (1 + r r). No factor is subnormal.
Value logistic(Value x, Value power) {
  const Value root = each(Opcode::Exp2, magnitude(power) * -0.5);
  const Value share = select(power > 0.0, root, 1.0);
  return x * share * (share * each(Opcode::Rcp, fma(root, root, 1.0)));
}

Value sigmoid(Value x) { return logistic(Term(1.0).like(x), x * -log2e); }

Value inverse_power_of_two(Value x) {
  constexpr int kExponentUnit = 1 << 23;
  const Value exponent = bitcast(x, x.type().with_element(DType::I32)) & 255 * kExponentUnit;
  return bitcast(254 * kExponentUnit - min(max(exponent, kExponentUnit), 253 * kExponentUnit),
                 x.type());
}

Value tanh(Value x) {
  const Value size = magnitude(x);
  const Value far = fma(each(Opcode::Rcp, each(Opcode::Exp2, size * (2 * log2e)) + 1.0), -2.0, 1.0);
  // Near zero that difference cancels, and the series does not.
  const Value square = x * x;
  const Value series = fma(fma(square, -17.0 / 315, 2.0 / 15), square, -1.0 / 3);
  return with_sign_of(select(size < 0.2, fma(size * square, series, size), far), x);
}

// Formula 26.2.17 of Abramowitz and Stegun.
Value normal_tail(Value x) {
  const Value t = each(Opcode::Rcp, fma(magnitude(x), 0.2316419, 1.0));
  Value series = fma(t, 1.330274429, -1.821255978);
  for (const double coefficient : {1.781477937, -0.356563782, 0.319381530})
    series = fma(series, t, coefficient);
  const double scale = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  return each(Opcode::Exp2, x * x * (-0.5 * log2e)) * (series * t * scale);
}

Value erf(Value x) {
  const Value square = x * x;
  const Value series = fma(fma(fma(square, -1.0 / 42, 0.1), square, -1.0 / 3), square, 1.0);
  const Value far = with_sign_of(fma(normal_tail(x * std::numbers::sqrt2), -2.0, 1.0), x);
  return select(square < 0.0625, x * series * (2 * std::numbers::inv_sqrtpi), far);
}

}  // namespace rocke::ir
