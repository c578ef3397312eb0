// Functions of each element.
#include <cfloat>
#include <cmath>
#include <numbers>

#include "ir/math.h"
#include "ir/narrow.h"
#include "kernels/common/access.h"
#include "lang/element_arithmetic.h"
#include "lang/operators.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "tile/activation.h"

namespace rocke::lang {
namespace {

using Function = std::function<Value(Value)>;

// It is computed in f32 and given in the argument's own float type. With `exact`, it has an f64
// form.
Verb of_floats(const std::string& name, const Function& f, double (*on_constant)(double) = nullptr,
               bool exact = false) {
  const auto run = [=](Context& context, const Objects& a) -> Object {
    const DType given = dtype_of(a[0], "x");
    if (on_constant && !is_run_time(a[0]))
      return on_constant(*binary(context, "*", a[0], 1.0).as<double>());
    if (given == DType::F64 && !exact)
      fail<TypeError>("{} is computed in f32. Convert an f64 with .to(f32) first.", name);
    const Object x = converted(context, a[0], given == DType::F64 ? given : DType::F32);
    const Object y = pointwise(context, {x}, [f](auto values) { return f(values[0]); });
    return is_float(given) && given <= DType::F64 ? converted(context, y, given) : y;
  };
  if (!exact) return {name + "(x)", run};
  return {name + "(x)", [run](Context& context, const Objects& a) {
            return remembering(context, run(context, a), a, [&context, run](const Objects& x) {
              return run(context, {converted(context, x[0], DType::F64)});
            });
          }};
}

Function whole(Opcode op) {
  return [op](Value x) { return x.builder->op(op, {x}); };
}

// The hardware flushes a subnormal result, but not its square root.
Value exp_by_squaring(Value x) {
  const Value root = ir::each(Opcode::Exp2, x * (std::numbers::log2e / 2));
  return root * root;
}

// Near zero it is 2 atanh(x / (2 + x)), by that function's series.
Value log_of_one_plus(Value x) {
  const Value ratio = x * ir::each(Opcode::Rcp, fma(x, 0.5, 1.0));
  const Value square = ratio * ratio;
  Value series = fma(square, 1.0 / (11 * 1024), 1.0 / (9 * 256));
  for (const double coefficient : {1.0 / (7 * 64), 1.0 / (5 * 16), 1.0 / (3 * 4), 1.0})
    series = fma(series, square, coefficient);
  return select(magnitude(x - 0.125) < 0.525, ratio * series,
                ir::each(Opcode::Log2, x + 1.0) * std::numbers::ln2);
}

Value exp_less_one(Value x) {
  Value series = fma(x, 1.0 / 40320, 1.0 / 5040);
  for (const double factorial : {720, 120, 24, 6, 2, 1}) series = fma(series, x, 1 / factorial);
  return select(magnitude(x) < 0.5, x * series, exp_ftz(x) - 1.0);
}

Object absolute(Context& context, const Objects& a) {
  if (const auto* real = a[0].as<double>()) return std::abs(*real);
  if (is_unsigned(dtype_of(a[0], "x"))) return a[0];
  if (is_integer(dtype_of(a[0], "x")))
    return binary(context, "max", a[0], unary(context, "-", a[0]));
  return pointwise(context, a, Opcode::Fabs);
}

Object fused(Context& context, const Objects& a) {
  const DType common = common_dtype(a, "fma");
  Objects operands;
  for (const Object& operand : a)
    operands.push_back(converted(context, operand, is_float(common) ? common : DType::F32));
  return pointwise(context, operands, Opcode::Fma);
}

// Of integers, one of which is unsigned.
Object saturated_integer(Context& context, Object x, DType from, DType to) {
  const auto digits = [](DType dtype) {
    return bits(dtype) - (is_unsigned(dtype) || dtype == DType::I1 ? 0 : 1);
  };
  if (!is_unsigned(from)) x = binary(context, "max", x, 0);
  if (digits(from) > digits(to))
    x = binary(context, "min", x, int64_t{INT64_MAX} >> (63 - digits(to)));
  return converted(context, x, to);
}

Object saturated_unsigned(Context& context, const Object& given, DType to) {
  const DType from = dtype_of(given, "it") == DType::F64 ? DType::F64 : DType::F32;
  const auto nearest = [from, to](std::span<const Value> x) {
    const Value whole = max(x[0].builder->op(Opcode::Rint, {x[0]}), 0.0);
    return select(whole < std::ldexp(1.0, bits(to)), convert_from(from, whole, to), -1);
  };
  return with_sign(pointwise(context, {converted(context, given, from)}, nearest), to);
}

// ir::saturate goes through f32, which does not hold every wide integer or f64.
Object saturated(Context& context, const Object& given, DType dtype) {
  const DType from = dtype_of(given, "what is converted");
  if (is_integer(from) && is_integer(dtype) && (is_unsigned(from) || is_unsigned(dtype)))
    return saturated_integer(context, given, from, dtype);
  if (is_unsigned(dtype)) return saturated_unsigned(context, given, dtype);
  const bool wide_integers =
      is_integer(from) && bits(from) >= 32 && is_integer(dtype) && bits(dtype) >= 32;
  if (dtype == DType::F64 || (wide_integers && bits(from) <= bits(dtype)))
    return converted(context, given, dtype);
  if (wide_integers)
    return converted(context,
                     binary(context, "min", binary(context, "max", given, INT32_MIN), INT32_MAX),
                     dtype);
  if (from != DType::F64 || dtype == DType::I1 || (is_float(dtype) && dtype != DType::F32))
    return pointwise(context, {converted(context, given, DType::F32)},
                     [dtype](auto x) { return ir::saturate(x[0], dtype); });
  return pointwise(context, {given}, [dtype](auto values) {
    const Value x = values[0];
    if (dtype == DType::F32)
      return convert(select(equal(x, x), min(max(x, double{-FLT_MAX}), double{FLT_MAX}), x), dtype);
    const double end = std::ldexp(1.0, bits(dtype) - 1);
    const Value nearest = select(equal(x, x), max(x.builder->op(Opcode::Rint, {x}), -end), 0.0);
    return select(nearest < end, convert(nearest, dtype), INT64_MAX >> (64 - bits(dtype)));
  });
}

Object to(Context& context, const Objects& a) {
  const DType dtype = to_dtype(a[1], "dtype");
  if (!to_flag(a[2], "saturate")) return converted(context, a[0], dtype);
  return converted(context, saturated(context, a[0], a[1].stored_as.value_or(dtype)), dtype);
}

Object reinterpreted(Context& context, const Objects& a) {
  const Object x = converted(context, a[0], dtype_of(a[0], "it"));
  const ir::Type type = x.as<Block>() ? to_dtype(a[1], "dtype") : to_type(a[1], "dtype");
  ir::Type held = type;
  held.element = signless(type.element);
  if (const auto* value = x.as<Dynamic>())
    return with_sign(Dynamic{bitcast(value->value, held)}, type.element);
  const auto cast = [held](auto values) {
    return bitcast(values[0], values[0].type().with_element(held.element));
  };
  return with_sign(pointwise(context, {x}, cast), type.element);
}

Object packed(Context& context, const Objects& a) {
  const Objects items = items_of(a[0]);
  if (items.empty()) fail("pack needs at least one value.");
  const DType dtype = common_dtype(items, "pack");
  std::vector<Value> parts;
  for (const Object& item : items) {
    if (item.as<Block>()) wrong_kind("what is packed", "a value", item);
    parts.push_back(converted(context, item, dtype).as<Dynamic>()->value);
  }
  return with_sign(Dynamic{ir::pack(parts)}, dtype);
}

Object promised(Context& context, const Objects& a) {
  Dynamic index = to_index(context, a[0], "x");
  index.multiple = std::max(index.multiple, multiple_of(to_count(a[1], "n", 1, INT32_MAX)));
  return index;
}

Object ceiling_quotient(Context& context, const Objects& a) {
  const auto is_natural = [&](const Object& x) {
    return x.as<Dynamic>() ? x.as<Dynamic>()->natural && !x.as<Dynamic>()->is_unsigned
                           : x.as<int64_t>() && *x.as<int64_t>() >= 0;
  };
  // Neither form adds to a, which could wrap.
  const bool natural = is_natural(a[0]) && is_natural(a[1]);
  Object quotient =
      natural ? binary(context, "+", binary(context, "//", binary(context, "-", a[0], 1), a[1]), 1)
              : binary(context, "+", binary(context, "//", a[0], a[1]),
                       binary(context, "!=", binary(context, "%", a[0], a[1]), 0));
  if (const auto* value = quotient.as<Dynamic>())
    return Dynamic{value->value, 1, natural, value->is_unsigned};
  return quotient;
}

}  // namespace

Verbs math_verbs() {
  using A = const Objects&;
  Verbs verbs = {
      of_floats("exp", exp_by_squaring, [](double x) { return std::exp(x); }),
      of_floats(
          "exp2", [](Value x) { return ir::each(Opcode::Exp2, x); },
          [](double x) { return std::exp2(x); }),
      of_floats("log", ir::log, [](double x) { return std::log(x); }),
      of_floats("log1p", log_of_one_plus, [](double x) { return std::log1p(x); }),
      of_floats("expm1", exp_less_one, [](double x) { return std::expm1(x); }),
      of_floats("log2", ir::log2, [](double x) { return std::log2(x); }),
      of_floats(
          "sqrt", whole(Opcode::Sqrt), [](double x) { return std::sqrt(x); }, true),
      of_floats("rsqrt", ir::rsqrt, [](double x) { return 1 / std::sqrt(x); }),
      of_floats("floor", whole(Opcode::Floor), nullptr, true),
      of_floats("ceil", whole(Opcode::Ceil), nullptr, true),
      of_floats("rint", whole(Opcode::Rint), nullptr, true),
      of_floats("sin", ir::sin, [](double x) { return std::sin(x); }),
      of_floats("cos", ir::cos, [](double x) { return std::cos(x); }),
      of_floats("tanh", ir::tanh, [](double x) { return std::tanh(x); }),
      of_floats("erf", ir::erf, [](double x) { return std::erf(x); }),
      of_floats("sigmoid", ir::sigmoid),
      {"abs(x)", absolute, true},
      {"isnan(x)", [](Context& c, A a) { return binary(c, "!=", a[0], a[0]); }},
      {"isinf(x)", [](Context& c, A a) { return binary(c, "==", absolute(c, a), HUGE_VAL); }},
      {"isfinite(x)", [](Context& c, A a) { return binary(c, "<", absolute(c, a), HUGE_VAL); }},
      {"fabs(x)", [](Context& c, A a) { return absolute(c, {binary(c, "*", a[0], 1.0)}); }, true},
      {"fma(a, b, c)", fused, true},
      {"minimum(a, b)", [](Context& c, A a) { return binary(c, "min", a[0], a[1]); }},
      {"maximum(a, b)", [](Context& c, A a) { return binary(c, "max", a[0], a[1]); }},
      {"where(condition, a, b)", [](Context& c, A a) { return choose(c, a[0], a[1], a[2]); }},
      {"cdiv(a, b)", ceiling_quotient},
      {"multiple_of(x, n)", promised},
      {"pack(values)", packed},
  };
  for (const char* name : {"relu", "gelu", "gelu_tanh", "silu"})
    verbs.push_back(of_floats(name, [kind = tile::parse_activation(name)](Value x) {
      return activate(kind, x, tile::Underflow::Gradual);
    }));
  for (const std::string owner : {"Value", "Tile"}) {
    verbs.push_back({owner + ".to(self, dtype, saturate?)", to});
    verbs.push_back({owner + ".bitcast(self, dtype)", reinterpreted});
    verbs.push_back(
        {owner + ".dtype", [](Context&, A a) { return ir::Type(dtype_of(a[0], "it")); }});
  }
  return verbs;
}

}  // namespace rocke::lang
