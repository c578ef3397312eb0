#include "emit/op_writer.h"

#include <algorithm>
#include <cctype>

#include "emit/spelling.h"
#include "support/error.h"

namespace rocke::emit {
namespace {

Piece parse_placeholder(const ir::OpInfo& op, std::string_view text) {
  using enum Piece::Kind;
  const size_t dot = text.find('.');
  const std::string_view name = text.substr(0, dot);
  const std::string property(dot == std::string_view::npos ? "" : text.substr(dot + 1));
  if (name == "r") return {Result};
  if (name == "target") return {Target, 0, property};
  if (name == "llvm") return {Flavor, 0, property};
  if (name.starts_with('_')) return {Temporary, 0, std::string(name.substr(1))};
  std::optional<Piece> piece;
  const auto look = [&](Piece::Kind kind, const auto& list) {
    for (size_t i = 0; i < list.size(); ++i)
      if (list[i].name == name) piece = Piece{kind, static_cast<int>(i), property};
  };
  look(Operand, op.operands);
  look(Attribute, op.attributes);
  look(Type, op.variables);
  if (!piece) internal_error(format("op {} has no ${}", op.name, name));
  if (const auto type = ir::find_type(property); type && piece->kind == Operand)
    return {Cast, piece->index, llvm_type(*type)};
  return *piece;
}

Line parse_line(const ir::OpInfo& op, std::string_view text) {
  Line line;
  for (size_t dollar = 0; (dollar = text.find('$')) != std::string_view::npos;) {
    line.push_back({Piece::Kind::Text, 0, std::string(text.substr(0, dollar))});
    text.remove_prefix(dollar + 1);
    const bool braced = text.starts_with('{');
    const auto* stop = std::ranges::find_if(text, [&](unsigned char c) {
      return braced ? c == '}' : std::isalnum(c) == 0 && c != '_';
    });
    const auto length = static_cast<size_t>(stop - text.begin());
    line.push_back(
        parse_placeholder(op, braced ? text.substr(1, length - 1) : text.substr(0, length)));
    text.remove_prefix(braced ? length + 1 : length);
  }
  line.push_back({Piece::Kind::Text, 0, std::string(text)});
  return line;
}

}  // namespace

const std::vector<Line>& lines_of(const ir::OpInfo& op, const ir::Lowering& lowering) {
  static const auto table = [] {
    std::vector<std::vector<std::vector<Line>>> by_op;
    for (const ir::OpInfo& row : ir::op_table()) {
      auto& by_lowering = by_op.emplace_back();
      for (const ir::Lowering& each : row.lowerings) {
        std::vector<Line>& lines = by_lowering.emplace_back();
        for (const std::string& text : each.llvm) lines.push_back(parse_line(row, text));
        if (!each.ptx.empty()) lines.push_back(parse_line(row, each.ptx));
      }
    }
    return by_op;
  }();
  return table[static_cast<size_t>(op.code)][&lowering - op.lowerings.data()];
}

}  // namespace rocke::emit
