#include "ir/op_table.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "support/gunzip.h"
#include "support/text.h"

namespace rocke::ir {
namespace {

using Json = nlohmann::ordered_json;

using namespace std::string_view_literals;

constexpr std::string_view kCompressedTable =
#include "ops.inc"
    ;

struct TypeClass {
  std::string_view name;
  bool (*test)(Type);
};

// A thread's share of 64xN sums, for the N that wgmma has. Integers have fewer.
bool is_wgmma_sums(Type type, DType element) {
  return type.element == element && type.count <= 128 &&
         type.count % (type.count < 16 || element == DType::F32 ? 4 : 8) == 0;
}

constexpr auto kTypeClasses = std::to_array<TypeClass>({
    {"any", [](Type t) { return t.space != Space::TensorMap; }},
    {"data", [](Type t) { return t.is_data(); }},
    {"storable", [](Type t) { return t.is_data() && t.element != DType::I1; }},
    {"int", [](Type t) { return t.is_integer(); }},
    {"float", [](Type t) { return t.is_float(); }},
    {"scalar", [](Type t) { return t.is_data() && t.count == 1; }},
    {"vector", [](Type t) { return t.count > 1; }},
    {"global", [](Type t) { return t.space == Space::Global; }},
    {"lds", [](Type t) { return t.space == Space::Lds; }},
    {"wgmma_f32", [](Type t) { return is_wgmma_sums(t, DType::F32); }},
    {"wgmma_i32", [](Type t) { return is_wgmma_sums(t, DType::I32); }},
});

int variable_index(const OpInfo& op, std::string_view name) {
  const auto found = std::ranges::find(op.variables, name, &TypeVariable::name);
  ensure(found != op.variables.end(), format("op {} has no type {}", op.name, name));
  return static_cast<int>(found - op.variables.begin());
}

TypeExpr parse_type_expr(const OpInfo& op, std::string_view text) {
  using enum TypeExpr::Form;
  if (const auto fixed = find_type(text)) return {Fixed, *fixed};
  if (text.starts_with("bool(")) return {BoolOf, {}, variable_index(op, text.substr(5, 1))};
  if (text.starts_with("element(")) return {ElementOf, {}, variable_index(op, text.substr(8, 1))};
  return {Variable, {}, variable_index(op, text)};
}

AttributeInfo parse_attribute(std::string_view name, std::string_view domain) {
  AttributeInfo attribute{std::string(name)};
  const auto number = [](std::string_view text) { return std::stoll(std::string(text)); };
  if (const auto ends = split(domain, ".."); ends.size() == 2) {
    attribute.low = number(ends[0]);
    attribute.high = number(ends[1]);
  } else if (domain == "i32") {
    attribute.low = INT32_MIN;
    attribute.high = INT32_MAX;
  } else if (domain != "i64") {
    for (const std::string_view choice : split(domain, "|"))
      attribute.choices.push_back(number(choice));
  }
  return attribute;
}

// "(p: P, #align: 1|2|4) -> T"
void parse_signature(OpInfo& op) {
  const auto sides = split(op.signature, " -> ");
  if (sides.size() == 2) op.result = parse_type_expr(op, sides[1]);
  const std::string_view list = sides[0].substr(1, sides[0].size() - 2);
  if (list.empty()) return;
  for (const std::string_view entry : split(list, ", ")) {
    const auto parts = split(entry, ": ");
    if (entry.starts_with('#'))
      op.attributes.push_back(parse_attribute(parts[0].substr(1), parts.at(1)));
    else if (!entry.ends_with("..."))
      op.operands.push_back({std::string(parts[0]), parse_type_expr(op, parts.at(1))});
  }
}

Lowering parse_lowering(const OpInfo& op, const Json& entry) {
  Lowering lowering;
  if (entry.contains("on")) {
    lowering.feature = find_feature(entry["on"].get<std::string>());
    ensure(lowering.feature.has_value(), format("op {} names an unknown feature", op.name));
  }
  if (entry.contains("if"))
    for (const auto& [variable, types] : entry["if"].items())
      lowering.conditions.emplace_back(variable_index(op, variable),
                                       TypeSet(types.get<std::string>()));
  if (entry.contains("llvm")) {
    const Json& lines = entry["llvm"];
    if (lines.is_string())
      lowering.llvm.push_back(lines.get<std::string>());
    else
      lines.get_to(lowering.llvm);
  }
  lowering.ptx = entry.value("ptx", "");
  if (!lowering.ptx.empty() && !lowering.feature) lowering.feature = Feature::Ptx;
  lowering.tied = entry.value("tied", "");
  lowering.input = entry.value("input", "");
  return lowering;
}

OpInfo parse_op(Opcode code, const std::string& name, const Json& entry) {
  static const std::map<std::string, Effect> effects = {{"pure", Effect::Pure},
                                                        {"partial", Effect::Partial},
                                                        {"lanes", Effect::Lanes},
                                                        {"read", Effect::Read},
                                                        {"write", Effect::Write}};
  OpInfo op{code, name, entry.at("doc"), entry.at("sig")};
  op.effect = effects.at(entry.value("effect", "pure"));
  op.structural = entry.value("structural", false);
  op.whole_wave = find_feature(entry.value("whole_wave", ""));
  op.rule = entry.value("rule", "");
  if (entry.contains("where"))
    for (const auto& [variable, types] : entry["where"].items())
      op.variables.push_back({variable, TypeSet(types.get<std::string>())});
  ensure(op.variables.size() <= kMaxTypeVariables, "too many type variables");
  parse_signature(op);
  if (entry.contains("lower"))
    for (const Json& lowering : entry["lower"])
      op.lowerings.push_back(parse_lowering(op, lowering));
  else if (!op.structural)
    op.lowerings.push_back(parse_lowering(op, entry));
  return op;
}

}  // namespace

TypeSet::TypeSet(std::string_view text) : text_(text) {
  for (const std::string_view alternative : split(text, "|")) {
    std::vector<Term>& terms = alternatives_.emplace_back();
    for (const std::string_view word : split(alternative, " ")) {
      const auto* named = std::ranges::find(kTypeClasses, word, &TypeClass::name);
      if (named != kTypeClasses.end())
        terms.push_back({.test = named->test});
      else if (const auto type = find_type(word))
        terms.push_back({.exactly = type});
      else
        terms.push_back({.bits = std::stoi(std::string(word.substr(1)))});
    }
  }
}

bool TypeSet::contains(Type type) const {
  const auto holds = [&](const Term& term) {
    if (term.test) return term.test(type);
    if (term.exactly) return type == *term.exactly;
    return type.is_data() && type.element != DType::I1 && type.bits() == term.bits;
  };
  return std::ranges::any_of(alternatives_,
                             [&](const auto& terms) { return std::ranges::all_of(terms, holds); });
}

const std::vector<OpInfo>& op_table() {
  static const std::vector<OpInfo> table = [] {
    std::vector<OpInfo> ops;
    const Json entries = Json::parse(gunzip(kCompressedTable));
    for (const auto& [name, entry] : entries.items())
      ops.push_back(parse_op(static_cast<Opcode>(ops.size()), name, entry));
    return ops;
  }();
  return table;
}

const OpInfo* find_op(std::string_view name) {
  static const auto by_name = [] {
    std::map<std::string_view, const OpInfo*> index;
    for (const OpInfo& op : op_table()) index[op.name] = &op;
    return index;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : found->second;
}

Opcode opcode(std::string_view name) {
  if (const OpInfo* row = find_op(name)) return row->code;
  fail("unknown op {}. docs/ops.md lists them.", in_quotes(name));
}

}  // namespace rocke::ir
