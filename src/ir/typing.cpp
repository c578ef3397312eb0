#include "ir/typing.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke::ir {
namespace {

bool is_bound(const TypeExpr& expr, const Bindings& bindings) {
  return expr.form == TypeExpr::Form::Fixed || bindings[expr.variable];
}

// Of one that is bound.
Type resolve(const TypeExpr& expr, const Bindings& bindings) {
  if (expr.form == TypeExpr::Form::Fixed) return expr.fixed;
  const Type bound = bindings[expr.variable].value_or(Type());
  if (expr.form == TypeExpr::Form::Variable) return bound;
  return expr.form == TypeExpr::Form::BoolOf ? bound.with_element(DType::I1) : Type(bound.element);
}

void match(const OpInfo& op, std::string_view what, const TypeExpr& expr, Type given,
           Bindings& bindings) {
  if (is_bound(expr, bindings)) {
    if (const Type expected = resolve(expr, bindings); expected != given)
      fail<TypeError>("{}{}: {} is {}, but must be {}.", op.name, op.signature, what,
                      to_string(given), to_string(expected));
    return;
  }
  ensure(expr.form == TypeExpr::Form::Variable, "a derived type comes before its variable");
  const TypeSet& allowed = op.variables[expr.variable].allowed;
  if (!allowed.contains(given))
    fail<TypeError>("{}{}: {} is {}, but must be {}.", op.name, op.signature, what,
                    to_string(given), allowed.text());
  bindings[expr.variable] = given;
}

void check_attributes(const OpInfo& row, const Op& op) {
  if (op.attributes.size() != row.attributes.size())
    fail<TypeError>("{}{} takes {} attributes, not {}.", row.name, row.signature,
                    row.attributes.size(), op.attributes.size());
  for (size_t i = 0; i < op.attributes.size(); ++i) {
    const AttributeInfo& domain = row.attributes[i];
    const int64_t given = op.attributes[i];
    if (given < domain.low || given > domain.high)
      fail("{}: {} is {}, but must be from {} to {}.", row.name, domain.name, given, domain.low,
           domain.high);
    if (!domain.choices.empty() && std::ranges::count(domain.choices, given) == 0)
      fail("{}: {} is {}, but must be one of {}.", row.name, domain.name, given,
           join(domain.choices));
  }
}

// `from` and `to` are the op's first and last type variables.
void check_rule(const OpInfo& row, const Op& op, Type from, Type to) {
  const auto require = [&](bool holds, std::string_view demand) {
    if (!holds)
      fail<TypeError>("{} from {} to {}: {}.", row.name, to_string(from), to_string(to), demand);
  };
  if (row.rule == "same_bits") {
    require(from.bits() == to.bits(), "both must have the same number of bits");
  } else if (row.rule == "inside") {
    require(from.element == to.element, "both must have the same element type");
    if (op.attributes[0] + to.count > from.count)
      fail("{}: {} elements from index {} are not inside {}.", row.name, to.count, op.attributes[0],
           to_string(from));
  } else if (row.rule == "fits") {
    const int64_t value = op.attributes[0];
    if (sign_extend(value, bits(to.element)) != value)
      fail("{}: {} does not fit in {}.", row.name, value, name(to.element));
  } else if (row.rule == "formats") {
    constexpr std::array kWords = {8, 8, 6, 6, 4};
    require(from.count == kWords.at(op.attributes[0]) && to.count == kWords.at(op.attributes[1]),
            "a and b must each hold 32 elements of their format");
  } else if (row.rule == "condition") {
    require(from.element == DType::I1 && (from.count == 1 || from.count == to.count),
            "the condition must be an i1, or one i1 for each element");
  } else {
    require(from.count == to.count, "both must have the same number of elements");
    require(row.rule != "wider" || to.bits() > from.bits(), "the result must be wider");
    require(row.rule != "narrower" || to.bits() < from.bits(), "the result must be narrower");
  }
}

Type type_pack(const KernelDef& kernel, const Op& op) {
  if (op.operands.size() < 2) fail<TypeError>("pack takes two or more values.");
  const Type part = kernel.types[op.operands[0]];
  for (const ValueId operand : op.operands)
    if (kernel.types[operand] != part || !part.is_data())
      fail<TypeError>("pack takes data of one type, not {} and {}.", to_string(part),
                      to_string(kernel.types[operand]));
  return Type::vector(part.element, static_cast<int64_t>(part.count * op.operands.size()));
}

const Lowering* find_lowering(const OpInfo& op, const Bindings& bindings, const Target& target) {
  const auto met = [&](const auto& condition) {
    const std::optional<Type>& bound = bindings[condition.first];
    return bound && condition.second.contains(*bound);
  };
  for (const Lowering& lowering : op.lowerings)
    if ((!lowering.feature || target.has(*lowering.feature)) &&
        std::ranges::all_of(lowering.conditions, met))
      return &lowering;
  return nullptr;
}

}  // namespace

Typing type_op(const KernelDef& kernel, const Op& op, std::optional<Type> wanted) {
  const OpInfo& row = info(op.code);
  Typing typing;
  check_attributes(row, op);
  if (op.code == Opcode::Pack) {
    typing.bindings[0] = type_pack(kernel, op);
  } else {
    if (op.operands.size() != row.operands.size())
      fail<TypeError>("{}{} takes {} operands, not {}.", row.name, row.signature,
                      row.operands.size(), op.operands.size());
    for (size_t i = 0; i < op.operands.size(); ++i)
      match(row, row.operands[i].name, row.operands[i].type, kernel.types[op.operands[i]],
            typing.bindings);
  }
  if (row.result) {
    if (wanted) match(row, "the result", *row.result, *wanted, typing.bindings);
    if (!is_bound(*row.result, typing.bindings))
      fail<TypeError>("{}{} needs a result type.", row.name, row.signature);
    typing.result = resolve(*row.result, typing.bindings);
  } else if (wanted) {
    fail<TypeError>("{}{} has no result.", row.name, row.signature);
  }
  if (!row.rule.empty())
    check_rule(row, op, typing.bindings[0].value_or(Type()),
               typing.bindings[row.variables.size() - 1].value_or(Type()));
  return typing;
}

Typing type_op(const KernelDef& kernel, const Op& op) {
  const OpInfo& row = info(op.code);
  if (op.results.size() != (row.result ? 1U : 0U))
    fail<TypeError>("{}{} cannot have {} results.", row.name, row.signature, op.results.size());
  return type_op(kernel, op,
                 op.results.empty() ? std::nullopt : std::optional(kernel.types[op.results[0]]));
}

const Lowering& select_lowering(const OpInfo& op, const Bindings& bindings, const Target& target) {
  if (const Lowering* lowering = find_lowering(op, bindings, target)) return *lowering;
  std::vector<std::string> types;
  for (const auto& bound : bindings)
    if (bound) types.push_back(to_string(*bound));
  std::vector<std::string_view> others;
  for (const Target& other : targets())
    if (find_lowering(op, bindings, other)) others.push_back(other.name);
  fail("{} has no op {}{}. {}", target.name, op.name, types.empty() ? "" : " on " + join(types),
       others.empty() ? "No target has it." : format("It is on {}.", join(others)));
}

}  // namespace rocke::ir
