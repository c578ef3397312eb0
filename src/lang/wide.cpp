#include "lang/wide.h"

#include <algorithm>

#include "lang/operators.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

constexpr int kMostWideSteps = 128;

bool holds(const Object& object, DType dtype) {
  const auto* value = object.as<Dynamic>();
  if (value) return value->value.type().is_data() && value->value.type().element == dtype;
  return object.as<Block>() && object.as<Block>()->dtype == dtype;
}

}  // namespace

bool is_python_float(const Object& object) {
  return object.as<double>() || (object.wide() && holds(object, DType::F32));
}

Object remembering(Context& context, Object result, const Objects& operands,
                   const std::function<Object(const Objects&)>& work) {
  if (!holds(result, DType::F32) || result.wide()) return result;
  Object::Wide wide;
  for (const Object& operand : operands) {
    if (!is_run_time(operand) || is_integer(dtype_of(operand, "it"))) continue;
    if (!is_python_float(operand)) return result;
    wide.cost = std::min(wide.cost + operand.wide()->cost, kMostWideSteps + 1);
    wide.from_parameter |= operand.wide()->from_parameter;
  }
  wide.make = [&context, operands, work] {
    Objects widened;
    for (const Object& operand : operands)
      widened.push_back(is_python_float(operand) ? converted(context, operand, DType::F64)
                                                 : operand);
    return converted(context, work(widened), DType::F64);
  };
  if (wide.cost > kMostWideSteps)
    wide.make = []() -> Object {
      fail(
          "this was computed in f32 from Python floats, in too many steps to do again in f64. "
          "Start with f64(...), or convert it with .to(f32).");
    };
  return result.with(std::make_shared<Object::Wide>(std::move(wide)));
}

bool can_have_all_digits(const Object& object) {
  const Object::Wide* wide = object.wide();
  const bool one = object.as<Dynamic>() && object.as<Dynamic>()->value.type() == DType::F32;
  return object.as<double>() ||
         (one && wide && !wide->from_parameter && wide->cost <= kMostWideSteps);
}

}  // namespace rocke::lang
