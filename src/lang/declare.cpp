#include "lang/declare.h"

#include <algorithm>
#include <span>
#include <utility>

#include "lang/configs.h"
#include "lang/operators.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

using Kind = Declared::Kind;

Constant constant_for(const Declared& declared, const Parameter& parameter,
                      const Arguments& arguments) {
  const auto given = arguments.find(parameter.name);
  if (given == arguments.end() && !parameter.usual)
    fail<TypeError>("{} has no default, so it needs a value.", parameter.name);
  Constant value = canonical_constant(
      declared, given == arguments.end() ? parameter.usual.value_or(0) : given->second);
  if (std::holds_alternative<std::string>(value) != parameter.is_string)
    fail<TypeError>("{} must be {}.", parameter.name,
                    parameter.is_string ? "a string" : "an integer");
  return value;
}

// A form counts all tensor parameters, and the context only those that are there.
size_t place_of_overlapped(const Context& context, size_t port, const Declared& declared) {
  const std::vector<Declared>& all = context.program.declared;
  for (size_t i = 0; i < context.tensors.size(); ++i) {
    const std::span before(all.data(), context.tensors[i].declared);
    if (std::cmp_equal(std::ranges::count(before, Kind::Tensor, &Declared::kind), port)) return i;
  }
  fail("{} can only overlap a tensor that comes before it.", declared.name);
}

Object declare_tensor(Context& context, size_t index, const std::string& text) {
  const Declared& declared = context.program.declared[index];
  if (text == kAbsent && declared.optional) return {};
  TensorForm form = parse_form(text);
  if (declared.dtype.value_or(form.dtype) != form.dtype)
    fail<TypeError>("{} must hold {}, not {}.", declared.name,
                    numpy_name(declared.dtype.value_or(form.dtype)), numpy_name(form.dtype));
  if (declared.rank.value_or(form.rank()) != form.rank())
    fail("{} must have {} axes, not {}.", declared.name, declared.rank.value_or(0), form.rank());
  if (form.overlap) form.overlap->port = place_of_overlapped(context, form.overlap->port, declared);
  check_element_type(form.dtype);
  View view{context.tensors.size(),
            {context.parameter({Part::Address, declared.name, form.dtype}), {1, form.width}}};
  for (int axis = 0; axis < form.rank(); ++axis) {
    const auto parameter = [&](Part part, std::string_view word) {
      return context.parameter({.part = part,
                                .argument = declared.name,
                                .axis = axis,
                                .label = format("{}.{}{}", declared.name, word, axis)});
    };
    const bool unit = form.axes[axis] == 'u';
    view.memory.extents.push_back(parameter(Part::Extent, "shape"));
    view.memory.strides.push_back(unit ? context.builder.integer(1, DType::I64)
                                       : parameter(Part::Stride, "stride"));
    view.axes.push_back({axis, unit ? form.width : 1});
  }
  context.tensors.push_back({index, form});
  return view;
}

Object declare_scalar(Context& context, size_t index, DType dtype) {
  const Declared& declared = context.program.declared[index];
  const bool wide = context.inferences.wide_parameters.contains(index);
  const DType passed = wide ? DType::F64 : dtype == DType::I1 ? DType::I32 : dtype;
  const Value given = context.parameter({Part::Number, declared.name, passed});
  const Object value = Dynamic{convert(given, dtype)};
  if (!declared.python || dtype != DType::F32) return value;
  const auto make = [&context, index, given] {
    if (context.inferences.wide_parameters.insert(index).second)
      context.request_rerun(Rerun::Digits);
    return Dynamic{convert(given, DType::F64)};
  };
  return value.with(std::make_shared<Object::Wide>(Object::Wide{make, 1, true}));
}

}  // namespace

Object constant_object(const Program& program, const Declared& declared, const Constant& value) {
  if (declared.kind != Kind::Real && declared.kind != Kind::Function)
    return std::visit([](const auto& held) { return Object(held); }, value);
  const auto& text = std::get<std::string>(value);
  if (declared.kind == Kind::Real) return parse_number<double>(text).value_or(0);
  if (text == kAbsent) return {};
  if (const auto own = declared.choices.find(text); own != declared.choices.end()) {
    const Program::Function& function = program.functions[own->second];
    return Closure{&function.node, &function.file, nullptr};
  }
  // Only a program that names print has a log for it.
  if (all_verbs().contains(text) && text != "print") return builtin(text);
  fail("{} is {}, but must be none or a function of the language{}.", declared.name,
       in_quotes(text),
       join(declared.choices, "", [](const auto& each) { return " or " + each.first; }));
}

Objects declare(Context& context, const Arguments& arguments) {
  const Program& program = context.program;
  const std::vector<Parameter> parameters = parameters_of(program);
  for (const auto& [name, value] : arguments)
    if (std::ranges::count(parameters, name, &Parameter::name) == 0)
      fail<TypeError>("it has no compile-time parameter {}. It has: {}.", in_quotes(name),
                      join(parameters, ", ", [](const Parameter& p) { return p.name; }));
  Objects objects;
  auto parameter = parameters.begin();
  for (const Declared& declared : program.declared) {
    const size_t index = objects.size();
    if (declared.kind == Kind::Scalar) {
      const DType dtype = declared.dtype.value_or(DType::I32);
      if (dtype != DType::I32 && dtype != DType::I64 && dtype != DType::F32 &&
          dtype != DType::F64 && dtype != DType::I1)
        fail<TypeError>("{} is {}, but a scalar parameter is bool, i32, i64, f32 or f64.",
                        declared.name, name(dtype));
      objects.push_back(declare_scalar(context, index, dtype));
    } else if (const Constant value = constant_for(declared, *parameter++, arguments);
               declared.kind == Kind::Tensor) {
      objects.push_back(declare_tensor(context, index, std::get<std::string>(value)));
    } else {
      objects.push_back(constant_object(program, declared, value));
    }
  }
  if (program.prints) {
    context.log = context.parameter({Part::Address, "print_log"});
    context.log_size = context.parameter(
        {.part = Part::Extent, .argument = "print_log", .label = "print_log.size"});
  }
  return objects;
}

std::vector<Parameter> parameters_of(const Program& program) {
  std::vector<Parameter> parameters;
  for (const Declared& declared : program.declared) {
    if (declared.kind == Kind::Scalar) continue;
    parameters.push_back({declared.name, declared.kind != Kind::Integer, declared.usual});
    if (is_tuned(program, declared.name))
      parameters.back().usual = program.configs[0].at(declared.name);
    if (declared.kind != Kind::Tensor) continue;
    const TensorArg dense = TensorArg::dense(declared.dtype.value_or(DType::F32),
                                             Extents(declared.rank.value_or(2), 16));
    parameters.back().usual = declared.optional ? kAbsent : to_string(form_of(dense, false));
  }
  return parameters;
}

}  // namespace rocke::lang
