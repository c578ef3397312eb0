#include "lang/operators.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "lang/element_arithmetic.h"
#include "lang/interpreter.h"
#include "lang/lists.h"
#include "lang/turns.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::lang {
namespace {

struct Operator {
  std::string_view symbol;
  Opcode on_integers;
  std::optional<Opcode> on_floats;
  std::optional<Opcode> on_unsigned = {};  // where the sign counts
};

constexpr auto kOperators = std::to_array<Operator>({
    {"+", Opcode::Add, Opcode::Fadd},
    {"-", Opcode::Sub, Opcode::Fsub},
    {"*", Opcode::Mul, Opcode::Fmul},
    {"/", Opcode::Div, Opcode::Fdiv},
    {"//", Opcode::Div, Opcode::Fdiv, Opcode::Udiv},
    {"%", Opcode::Mod, Opcode::Fdiv, Opcode::Umod},
    {"&", Opcode::And, {}},
    {"|", Opcode::Or, {}},
    {"^", Opcode::Xor, {}},
    {"<<", Opcode::Shl, {}},
    {">>", Opcode::Ashr, {}, Opcode::Lshr},
    {"==", Opcode::CmpEq, Opcode::FcmpEq},
    {"!=", Opcode::CmpNe, Opcode::FcmpNe},
    {"<", Opcode::CmpLt, Opcode::FcmpLt, Opcode::CmpUlt},
    {"<=", Opcode::CmpLe, Opcode::FcmpLe, Opcode::CmpUle},
    {">", Opcode::CmpGt, Opcode::FcmpGt, Opcode::CmpUlt},
    {">=", Opcode::CmpGe, Opcode::FcmpGe, Opcode::CmpUle},
    {"min", Opcode::Smin, Opcode::Fmin, Opcode::Umin},
    {"max", Opcode::Smax, Opcode::Fmax, Opcode::Umax},
});

double to_real(const Object& x) {
  return x.as<double>() ? *x.as<double>() : static_cast<double>(to_integer(x, "a number"));
}

[[noreturn]] void no_operator(std::string_view op, const Object& a, const Object& b) {
  fail<TypeError>("{} does not work on {} and {}.", op, describe(a), describe(b));
}

template <class T>
std::optional<Object> compared(std::string_view op, T a, T b) {
  if (op == "==" || op == "!=") return (a == b) == (op == "==");
  if (op == "<" || op == ">") return op == "<" ? a < b : a > b;
  if (op == "<=" || op == ">=") return op == "<=" ? a <= b : a >= b;
  if (op == "min" || op == "max") return op == "min" ? std::min(a, b) : std::max(a, b);
  return std::nullopt;
}

std::optional<Object> on_reals(std::string_view op, double a, double b) {
  if (b == 0 && (op == "/" || op == "//" || op == "%")) fail("division by zero.");
  if (op == "+" || op == "-") return op == "+" ? a + b : a - b;
  if (op == "*" || op == "/") return op == "*" ? a * b : a / b;
  if (op == "//" || op == "%") {
    double rest = std::fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return op == "//" ? std::round((a - rest) / b) : rest;
  }
  if (op == "**") return std::pow(a, b);
  return compared(op, a, b);
}

std::optional<Object> on_whole_numbers(std::string_view op, int64_t a, int64_t b) {
  const auto checked = [&](bool overflows) {
    if (overflows) fail("{} {} {} does not fit in 64 bits.", a, op, b);
  };
  int64_t result = 1;
  if (op == "+")
    checked(__builtin_add_overflow(a, b, &result));
  else if (op == "-")
    checked(__builtin_sub_overflow(a, b, &result));
  else if (op == "*")
    checked(__builtin_mul_overflow(a, b, &result));
  else if (op == "&" || op == "|" || op == "^")
    result = op == "&" ? a & b : op == "|" ? a | b : a ^ b;
  else if (op == "/" || (op == "**" && b < 0))
    return on_reals(op, static_cast<double>(a), static_cast<double>(b));
  else if (op == "**") {
    checked(b > 64);
    for (int64_t i = 0; i < b; ++i) checked(__builtin_mul_overflow(result, a, &result));
  } else if (op == "<<" || op == ">>") {
    if (b < 0 || b > 62) fail("a shift is by 0 to 62 bits, not {}.", b);
    if (op == ">>") return a >> b;
    checked(__builtin_mul_overflow(a, int64_t{1} << b, &result));
  } else if (op == "//" || op == "%") {
    if (b == 0) fail("division by zero.");
    checked(a == INT64_MIN && b == -1);
    const bool down = a % b != 0 && (a < 0) != (b < 0);
    result = op == "//" ? a / b - (down ? 1 : 0) : a % b + (down ? b : 0);
  } else {
    return compared(op, a, b);
  }
  return result;
}

bool same_constant(const Object& a, const Object& b) {
  if (a.as<int64_t>() && b.as<int64_t>()) return *a.as<int64_t>() == *b.as<int64_t>();
  if (is_number(a) && is_number(b)) return to_real(a) == to_real(b);
  if (a.as<Missing>() || b.as<Missing>()) no_operator("==", a, b);
  if (a.is_none() || b.is_none()) return a.is_none() == b.is_none();
  if (b.as<ir::Type>() && (a.as<std::string>() || (b.stored_as && !a.stored_as)))
    return same_constant(b, a);
  // An unsigned tensor's dtype is both the type that it holds and the one that it is loaded as.
  if (a.as<ir::Type>() && (b.as<std::string>() || b.as<ir::Type>()))
    return to_type(a, "it") == to_type(b, "it") || a.stored_as == to_type(b, "it");
  const auto left = constant_text(a);
  const auto right = constant_text(b);
  if (!left || !right) no_operator("==", a, b);
  if (a.as<Tuple>() && b.as<Tuple>())
    return (list_state(a) == nullptr) == (list_state(b) == nullptr) &&
           std::ranges::equal(a.as<Tuple>()->items, b.as<Tuple>()->items, same_constant);
  return left == right && (a.as<std::string>() == nullptr) == (b.as<std::string>() == nullptr);
}

// Tuples, strings, types and None.
Object on_others(Context& context, std::string_view op, const Object& a, const Object& b) {
  if (op == "is" && (list_state(a) || list_state(b))) return list_state(a) == list_state(b);
  if (op == "==" || op == "!=" || op == "is") return same_constant(a, b) == (op != "!=");
  if (op == "+" && a.as<std::string>() && b.as<std::string>())
    return call(context, builtin("str"), {a, b});
  if (op == "*" && b.as<Tuple>() && !a.as<Tuple>()) return on_others(context, op, b, a);
  const auto* left = a.as<Tuple>();
  const auto* right = b.as<Tuple>();
  if (!left || (op == "+" ? !right : op != "*" || right)) no_operator(op, a, b);
  Objects items = right ? left->items : Objects();
  const Objects& more = right ? right->items : left->items;
  const int times = op == "+" ? 1
                              : to_count(b, "the number of repeats", INT32_MIN,
                                         16384 / std::max<int>(1, std::ssize(more)));
  for (int i = 0; i < times; ++i) items.insert(items.end(), more.begin(), more.end());
  return sequence_like(context, a, std::move(items));
}

Object contains(Context& context, const Object& sequence, const Object& wanted) {
  if (!sequence.as<Tuple>() && !sequence.as<Range>()) no_operator("in", wanted, sequence);
  Object found = false;
  for (const Object& item : items_of(sequence)) {
    const Object same = binary(context, "==", wanted, item);
    if (constant_truth(same) == true) return true;
    if (!constant_truth(same))
      found = binary(context, "|", found, Dynamic{to_condition(context, same)});
  }
  return found;
}

// A constant past the signed range stands for its bits, which is wrong where its size counts.
void check_signed(std::string_view op, const Object& operand, DType dtype) {
  const auto* whole = operand.as<int64_t>();
  const bool on_bits = op == "+" || op == "-" || op == "*" || op == "&" || op == "|" || op == "^" ||
                       op == "<<" || op == "==" || op == "!=";
  if (whole && is_unsigned(dtype)) {
    const bool fits = *whole >= 0 && (dtype == DType::U64 || *whole >> bits(dtype) == 0);
    if (!fits && (!on_bits || (dtype != DType::U64 && (op == "==" || op == "!="))))
      fail("{} does not fit in {}, as {} needs. Convert the other side with .to().", *whole,
           name(dtype), op);
  } else if (whole && !on_bits && is_integer(dtype) && sign_extend(*whole, bits(dtype)) != *whole)
    fail("{} does not fit in {}, which {} takes as signed. Widen the other side with .to().",
         *whole, name(dtype), op);
}

Object power(Context& context, const Object& a, const Object& b) {
  if (is_number(b) && std::abs(to_real(b)) <= 16 && to_real(b) == std::floor(to_real(b))) {
    const int times = static_cast<int>(to_real(b));
    const bool real = b.as<double>() || times < 0;
    const Object base = real && is_integer(dtype_of(a, "**")) ? binary(context, "*", a, 1.0) : a;
    if (times == 0) return choose(context, true, 1, base);
    Object product = base;
    for (int i = 1; i < std::abs(times); ++i) product = binary(context, "*", product, base);
    return times < 0 ? binary(context, "/", 1, product) : product;
  }
  if (is_number(b) && std::abs(to_real(b)) == 0.5) {
    const Object root = call(context, builtin("sqrt"), {a});
    return to_real(b) < 0 ? binary(context, "/", 1, root) : root;
  }
  const double base = is_number(a) ? to_real(a) : 0;
  const auto by_squaring = [&context, b, base](DType dtype) {
    const DType count = std::clamp(dtype_of(b, "**"), DType::I32, DType::I64);
    return pointwise(context, {converted(context, b, count)},
                     [=](auto x) { return whole_power(base, x[0], dtype); });
  };
  const bool whole = base != 0 && base == std::floor(base) && std::abs(base) < 0x1p62 &&
                     is_integer(dtype_of(b, "**"));
  if (!whole && base <= 0)
    fail(
        "** takes a constant exponent that is 0.5 or whole, from -16 to 16, or a positive constant "
        "base. Use exp and log.");
  if (dtype_of(b, "**") == DType::F64)
    fail<TypeError>("** is computed in f32. Convert an f64 with .to(f32) first.");
  const auto by_exp2 = [&] {
    const Object scaled = binary(context, "*", converted(context, b, DType::F32), std::log2(base));
    return pointwise(context, {scaled}, [](auto x) { return ir::exp2(x[0]); });
  };
  if (is_float(dtype_of(b, "**"))) return by_exp2();
  // exp2 is exact only for a base that is a power of two.
  return (!whole || is_power_of_two(static_cast<int64_t>(base)) ? by_exp2()
                                                                : by_squaring(DType::F32))
      .with(std::make_shared<Object::Wide>(Object::Wide{[=] { return by_squaring(DType::F64); }}));
}

// What is known of an integer result.
Dynamic with_facts(Value value, std::string_view op, const Dynamic& a, const Dynamic& b,
                   const int64_t* constant) {
  Dynamic result{value, 1, a.natural && b.natural && op != "-"};
  if (op == "*")
    result.multiple = a.multiple * b.multiple;
  else if (op == "&")
    result.multiple = std::max(a.multiple, b.multiple);
  else if (op == "<<")
    result.multiple = a.multiple << (constant ? std::min<int64_t>(*constant, 8) : 0);
  else if (op == ">>" && constant)
    result.multiple = std::max(a.multiple >> std::min<int64_t>(*constant, 16), 1);
  else if (op == "//" && constant && *constant > 0 && a.multiple % *constant == 0)
    result.multiple = a.multiple / static_cast<int>(*constant);
  else if (op != "//" && op != ">>")
    result.multiple = std::min(a.multiple, b.multiple);
  result.multiple = std::min(result.multiple, kMostMultiple);
  // No tile is so long. This is a hash, which is meant to wrap.
  if (constant && value.type() == DType::I32 && *constant > (op == "<<" ? 16 : 1 << 16) &&
      (op == "*" || op == "<<"))
    result.natural = false;
  result.natural |= ((op == "max" || op == "&") && a.natural) ||
                    ((op == "max" || op == "&" || op == "%") && b.natural);
  return result;
}

// A number moves a tile that counts up by one, such as `start + arange(n)`, and it still does.
Object with_first(Context& context, std::string_view op, const Object& result, const Object& a,
                  const Object& b) {
  const bool turned = op == "+" && b.as<Block>();
  const auto* counting = (turned ? b : a).as<Block>();
  const Object& by = turned ? a : b;
  if (!counting || !counting->first || by.as<Block>()) return result;
  Block moved = *result.as<Block>();
  moved.first = *binary(context, op, *counting->first, by).as<Dynamic>();
  return moved;
}

bool is_binary_power(double x) {
  int exponent = 0;
  return std::abs(std::frexp(x, &exponent)) == 0.5;
}

int elements_of(const Object& object) {
  const auto* block = object.as<Block>();
  return block ? block->shape[0] * block->shape[1] : 1;
}

// The type that holds all of both integer types.
DType holding_both(DType a, DType b, std::string_view what) {
  if (bits(a) < bits(b) || (bits(a) == bits(b) && is_unsigned(b))) std::swap(a, b);
  if (!is_unsigned(a) || is_unsigned(b) || b == DType::I1) return a;
  if (a == DType::U64)
    fail<TypeError>("{} has both u64 and {}, and neither holds the other. Convert one with .to().",
                    what, name(b));
  return a == DType::U8 ? DType::I16 : a == DType::U16 ? DType::I32 : DType::I64;
}

DType unsigned_form(DType dtype) {
  const int size = bits(dtype);
  return size <= 8 ? DType::U8 : size == 16 ? DType::U16 : size == 32 ? DType::U32 : DType::U64;
}

// The sign of a shift's count does not change that of what is shifted.
DType operation_dtype(std::string_view op, const Object& a, const Object& b) {
  if ((op != "<<" && op != ">>") || !is_run_time(a) || !is_run_time(b))
    return common_dtype({a, b}, op);
  const DType left = dtype_of(a, op), right = dtype_of(b, op);
  if (is_float(left) || is_float(right)) return common_dtype({a, b}, op);
  const DType wider = std::max(signless(left), signless(right));
  return is_unsigned(left) ? unsigned_form(wider) : wider;
}

Object arithmetic(Context& context, const Operator& row, const Object& a, const Object& b) {
  const std::string_view op = row.symbol;
  if (const std::optional<Block> sums = op == "*" ? rescaled(context, a, b) : std::nullopt)
    return *sums;
  DType dtype = operation_dtype(op, a, b);
  const bool logical = row.on_integers == Opcode::And || row.on_integers == Opcode::Or ||
                       row.on_integers == Opcode::Xor || op == "==" || op == "!=";
  if (op == "/" && is_integer(dtype)) dtype = DType::F32;
  if (dtype == DType::I1 && !logical) dtype = DType::I32;
  if (is_float(dtype) && !row.on_floats) no_operator(op, a, b);
  if (dtype > DType::F64)
    fail<TypeError>("{} has no arithmetic. Convert it with .to(f32).", name(dtype));
  for (const Object& operand : {a, b}) check_signed(op, operand, dtype);
  const Object left = converted(context, a, dtype);
  const Object right = converted(context, b, dtype);
  const auto* constant = b.as<int64_t>();
  const bool divides = op == "//" || op == "%";
  if (is_integer(dtype) && constant && divides && *constant == 0) fail("division by zero.");
  if (constant && (op == "<<" || op == ">>")) to_count(b, "the shift", 0, bits(dtype) - 1);
  const bool scalars = left.as<Dynamic>() && right.as<Dynamic>();
  const int shift = constant && is_power_of_two(*constant)
                        ? std::countr_zero(static_cast<uint64_t>(*constant))
                        : -1;

  const bool any_count = !constant && (op == "<<" || op == ">>");
  const bool by_positive = !scalars && constant && *constant > 0;
  const bool shares_divisor = op == "/" && dtype == DType::F32 && !scalars &&
                              !(is_number(b) && is_binary_power(to_real(b))) &&
                              elements_of(left) >= 4 * std::max(elements_of(right), 256);
  const Opcode code = is_float(dtype)      ? row.on_floats.value_or(Opcode::Fadd)
                      : is_unsigned(dtype) ? row.on_unsigned.value_or(row.on_integers)
                                           : row.on_integers;
  const bool mirrored = is_unsigned(dtype) && (op == ">" || op == ">=");

  Object result = pointwise(context, {left, right}, [=](std::span<const Value> x) {
    ir::Builder& builder = *x[0].builder;
    if (any_count) return shifted(code, x[0], x[1]);
    if (shares_divisor) return quotient_by_reciprocal(x[0], x[1]);
    if (!divides) return mirrored ? builder.op(code, {x[1], x[0]}) : builder.op(code, x);
    if (is_float(dtype))
      return op == "//" ? floored_quotient(x[0], x[1]) : floored_remainder(x[0], x[1]);
    if (is_unsigned(dtype))
      return by_positive ? builder.op(code, x) : rounded_down(code, x[0], x[1]);
    if (shift < 0)
      return by_positive ? rounded_down_by_positive(code, x[0], x[1])
                         : rounded_down(code, x[0], x[1]);
    return code == Opcode::Div
               ? builder.op(Opcode::Ashr, {x[0], builder.integer(shift, x[0].type())})
               : x[0] & (x[1] - 1);
  });
  if (is_unsigned(dtype))
    return dtype_of(result, op) == DType::I1 ? result : with_sign(result, dtype);
  if (!scalars && is_integer(dtype) && (op == "+" || op == "-"))
    return with_first(context, op, result, a, b);
  if (!scalars || dtype_of(result, op) != dtype || is_float(dtype) || dtype == DType::I1)
    return result;
  if (divides)
    context.divisions[result.as<Dynamic>()->value.id] = {left.as<Dynamic>()->value.id,
                                                         right.as<Dynamic>()->value.id, op == "%"};
  return with_facts(result.as<Dynamic>()->value, op, *left.as<Dynamic>(), *right.as<Dynamic>(),
                    constant);
}

}  // namespace

int multiple_of(int64_t constant) {
  return 1 << std::countr_zero(static_cast<uint64_t>(constant) | kMostMultiple);
}

DType dtype_of(const Object& object, std::string_view what) {
  if (const auto* block = object.as<Block>()) return block->dtype;
  if (const auto* value = object.as<Dynamic>(); value && value->value.type().is_data())
    return value->is_unsigned ? unsigned_form(value->value.type().element)
                              : value->value.type().element;
  if (const auto* whole = object.as<int64_t>())
    return *whole == static_cast<int32_t>(*whole) ? DType::I32 : DType::I64;
  if (!is_number(object)) wrong_kind(what, "a number or a tile", object);
  return object.as<bool>() ? DType::I1 : DType::F32;
}

DType common_dtype(const Objects& operands, std::string_view what) {
  DType common = DType::I1;
  for (const Object& operand : operands) {
    const DType own = dtype_of(operand, what);
    if (!is_run_time(operand) || own == common) continue;
    if (is_float(own) && is_float(common) && bits(own) == bits(common))
      fail<TypeError>("{} has both {} and {}, and neither holds the other. Convert one with .to().",
                      what, name(common), name(own));
    if (is_integer(own) && is_integer(common))
      common = holding_both(common, own, what);
    else if (is_float(own) != is_float(common) ? is_float(own) : bits(own) > bits(common))
      common = own;
  }
  const bool open = common == DType::I1;  // no operand has fixed a width
  for (const Object& operand : operands) {
    const DType own = dtype_of(operand, what);
    if (!is_run_time(operand) && is_integer(common) &&
        (is_float(own) || (open && bits(own) > bits(common))))
      common = own;
  }
  return common;
}

Object converted(Context& context, const Object& object, DType to) {
  if (const Object::Wide* wide = object.wide()) {
    const bool needs_it = signless(to) == (is_python_float(object) ? DType::F64 : DType::I64);
    context.asked_for_digits |= needs_it && is_python_float(object);
    return needs_it ? with_sign(wide->make(), to) : converted(context, object.with(nullptr), to);
  }
  const DType from = dtype_of(object, "what is converted");
  if (is_run_time(object) && (is_unsigned(from) || is_unsigned(to))) {
    if (signless(from) == signless(to)) return with_sign(object, to);
    const Object result = with_sign(
        pointwise(context, {object}, [from, to](auto x) { return convert_from(from, x[0], to); }),
        to);
    const auto* value = result.as<Dynamic>();
    if (!value || !is_unsigned(from) || is_float(to) || bits(to) < bits(from)) return result;
    return Dynamic{value->value, object.as<Dynamic>()->multiple, true, value->is_unsigned};
  }
  if (const auto* value = object.as<Dynamic>();
      value && is_integer(from) && is_integer(to) && bits(to) >= bits(from))
    return Dynamic{convert(value->value, to), value->multiple, value->natural || from == DType::I1};
  if (is_run_time(object))
    return from == to ? object : pointwise(context, {object}, [from, to](auto x) {
      return convert_from(from, x[0], to);
    });
  if (to == DType::I1) return Dynamic{context.builder.integer(to_flag(object, "it") ? 1 : 0, to)};
  if (is_float(to))
    return Dynamic{
        convert(context.builder.real(to_real(object), to > DType::F64 ? DType::F32 : to), to)};
  if (is_float(from) && !(std::abs(to_real(object)) < 0x1p62))
    fail("{} is no integer.", to_real(object));
  const int64_t whole =
      is_float(from) ? static_cast<int64_t>(to_real(object)) : to_integer(object, "it");
  return Dynamic{context.builder.integer(whole, signless(to)), multiple_of(whole),
                 sign_extend(whole, bits(to)) >= 0, is_unsigned(to)};
}

Object assignable(Context& context, const Object& object, DType to) {
  if (is_float(dtype_of(object, "what is stored")) && is_integer(to))
    fail<TypeError>("{} cannot be stored as {}. Convert it with .to().", describe(object),
                    name(to));
  return converted(context, object, to);
}

Dynamic to_index(Context& context, const Object& object, std::string_view what) {
  const auto* value = object.as<Dynamic>();
  if (value ? !value->value.type().is_integer() || value->value.type().count != 1
            : !object.as<int64_t>() && !object.as<bool>())
    wrong_kind(what, "one integer", object);
  const DType dtype = dtype_of(object, what);
  if (dtype == DType::U64)
    return {binary(context, "min", object, int64_t{INT64_MAX}).as<Dynamic>()->value, 1, true};
  const bool is_wide = dtype == DType::I64 || dtype == DType::U32;
  return *converted(context, object, is_wide ? DType::I64 : DType::I32).as<Dynamic>();
}

void refuse_mask(const Object& index) {
  if (is_run_time(index) && dtype_of(index, "an index") == DType::I1)
    fail<TypeError>(
        "{} is a mask, which cannot be an index. Choose values with where(mask, a, b), or skip "
        "elements of a tensor with the index where(mask, i, -1). For 0 and 1, use .to(i32).",
        describe(index));
}

Value to_condition(Context& context, const Object& object) {
  if (const auto truth = constant_truth(object))
    return context.builder.integer(*truth ? 1 : 0, DType::I1);
  const auto* value = object.as<Dynamic>();
  if (!value || value->value.type().count != 1)
    fail<TypeError>(
        "{} is not one truth value. Choose among elements with where(), combine masks with & and "
        "|, or reduce it first.",
        describe(object));
  return convert(value->value, DType::I1);
}

Object binary(Context& context, std::string_view op, const Object& a, const Object& b) {
  if (op == "in") return contains(context, b, a);
  if (is_number(a) && is_number(b) && op != "is") {
    const auto result = a.as<double>() || b.as<double>()
                            ? on_reals(op, to_real(a), to_real(b))
                            : on_whole_numbers(op, to_integer(a, "it"), to_integer(b, "it"));
    if (!result) no_operator(op, a, b);
    return a.as<bool>() && b.as<bool>() && (op == "&" || op == "|" || op == "^")
               ? Object(to_flag(*result, "it"))
               : *result;
  }
  if (op == "is" || !(is_number(a) || is_run_time(a)) || !(is_number(b) || is_run_time(b)))
    return on_others(context, op, a, b);
  if (op == "**") return power(context, a, b);
  const auto* row = std::ranges::find(kOperators, op, &Operator::symbol);
  if (row == kOperators.end()) no_operator(op, a, b);

  const auto is_plain = [&](const Object& x) {
    return !x.as<Block>() && (is_integer(dtype_of(x, op)) || can_have_all_digits(x));
  };
  if (row->on_integers >= Opcode::CmpEq && row->on_integers <= Opcode::CmpGe &&
      (is_python_float(a) || is_python_float(b)) && is_plain(a) && is_plain(b))
    return binary(context, op, converted(context, a, DType::F64), b);
  return remembering(
      context, arithmetic(context, *row, a, b), {a, b}, [&context, row](const Objects& x) {
        return binary(context, row->symbol, converted(context, x[0], DType::F64), x[1]);
      });
}

Object unary(Context& context, std::string_view op, const Object& x) {
  if (op == "not") {
    const auto truth = constant_truth(x);
    return truth ? Object(!*truth) : Dynamic{to_condition(context, x) ^ 1};
  }
  const DType dtype = dtype_of(x, format("the operand of {}", op));
  if (op == "+") return x;
  if (op == "~") return binary(context, "^", x, dtype == DType::I1 ? Object(true) : -1);
  if (is_integer(dtype)) return binary(context, "-", 0, x);
  if (const auto* real = x.as<double>()) return -*real;
  const auto negate = [&context](const Objects& operands) {
    return pointwise(context, operands, Opcode::Fneg);
  };
  return remembering(context, negate({x}), {x}, negate);
}

Object choose(Context& context, const Object& condition, const Object& a, const Object& b) {
  const DType dtype = common_dtype({a, b}, "a choice");
  const Objects operands = {converted(context, condition, DType::I1), converted(context, a, dtype),
                            converted(context, b, dtype)};
  Object result = pointwise(context, operands, Opcode::Select);
  if (dtype == DType::F32)
    return remembering(context, result, {operands[0], a, b},
                       [&context](const Objects& x) { return choose(context, x[0], x[1], x[2]); });
  if (is_unsigned(dtype)) return with_sign(result, dtype);
  if (!result.as<Dynamic>() || is_float(dtype)) return result;
  return with_facts(result.as<Dynamic>()->value, "min", *operands[1].as<Dynamic>(),
                    *operands[2].as<Dynamic>(), nullptr);
}

}  // namespace rocke::lang
