// LLVM's AMDGPU headers are not installed, so operand roles come from the printed form.
#include <algorithm>
#include <charconv>
#include <memory>
#include <optional>

#include "toolchain/decoder.h"

namespace rocke::isa {
namespace {

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\n") - first + 1);
}

// Splits at spaces and commas that are outside brackets.
std::vector<std::string_view> split(std::string_view text) {
  std::vector<std::string_view> tokens;
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    const char c = i < text.size() ? text[i] : ' ';
    if (c == '(' || c == '[') ++depth;
    if (c == ')' || c == ']') --depth;
    if (depth > 0 || (c != ' ' && c != ',' && c != '\t')) continue;
    if (i > start) tokens.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  return tokens;
}

bool unwrap(std::string_view& text, std::string_view open, std::string_view close) {
  if (text.size() <= open.size() + close.size()) return false;
  if (!text.starts_with(open) || !text.ends_with(close)) return false;
  text = text.substr(open.size(), text.size() - open.size() - close.size());
  return true;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  const bool negative = unwrap(text, "-", "");
  const int base = unwrap(text, "0x", "") ? 16 : 10;
  uint64_t magnitude = 0;
  const char *first = std::to_address(text.begin()), *last = first + text.size();
  const auto [end, error] = std::from_chars(first, last, magnitude, base);
  if (error != std::errc() || end != last) return std::nullopt;
  return static_cast<int64_t>(negative ? 0 - magnitude : magnitude);
}

bool parse_number(std::string_view text, Operand& operand) {
  if (const auto integer = parse_integer(text)) {
    operand.kind = OperandKind::Integer;
    operand.integer = *integer;
    operand.literal = text.starts_with("0x");
    return true;
  }
  const char *first = std::to_address(text.begin()), *last = first + text.size();
  const auto [end, error] = std::from_chars(first, last, operand.real);
  operand.kind = OperandKind::Float;
  return error == std::errc() && end == last;
}

bool parse_register(std::string_view text, Operand& operand) {
  const auto found = [&](OperandKind kind, uint64_t index, uint64_t count) {
    operand.kind = kind;
    operand.index = static_cast<uint16_t>(index);
    operand.count = static_cast<uint16_t>(count);
    return true;
  };
  if (text == "m0") return found(OperandKind::Sgpr, kM0, 1);
  if (text == "null") return found(OperandKind::Sgpr, kNull, 1);
  static constexpr std::pair<std::string_view, uint16_t> kPairs[] = {
      {"vcc", kVcc}, {"exec", kExec}, {"flat_scratch", kFlatScratch}, {"xnack_mask", kXnackMask}};
  for (const auto& [name, index] : kPairs) {
    if (!text.starts_with(name)) continue;
    const std::string_view rest = text.substr(name.size());
    if (rest.empty()) return found(OperandKind::Sgpr, index, 2);
    if (rest == "_lo" || rest == "_hi") return found(OperandKind::Sgpr, index + (rest == "_hi"), 1);
  }

  if (unwrap(text, "", ".l")) operand.half = RegisterHalf::Low;
  if (unwrap(text, "", ".h")) operand.half = RegisterHalf::High;
  OperandKind kind = OperandKind::Sgpr;
  int base = 0;
  if (unwrap(text, "ttmp", "")) {
    base = kTtmp;
  } else if (unwrap(text, "v", "")) {
    kind = OperandKind::Vgpr;
  } else if (unwrap(text, "a", "")) {
    kind = OperandKind::Agpr;
  } else if (!unwrap(text, "s", "")) {
    return false;
  }
  const size_t colon = unwrap(text, "[", "]") ? text.find(':') : std::string_view::npos;
  const auto first = parse_integer(text.substr(0, colon));
  const auto last = colon == std::string_view::npos ? first : parse_integer(text.substr(colon + 1));
  // Unsigned, since a number past any register may wrap.
  const auto number = [](int64_t value) { return static_cast<uint64_t>(value); };
  return first && last && found(kind, base + number(*first), number(*last) - number(*first) + 1);
}

std::optional<Operand> parse_operand(std::string_view text) {
  Operand operand;
  if (text == "off") return operand;
  if (parse_number(text, operand)) return operand;
  operand.neg = unwrap(text, "neg(", ")") || unwrap(text, "-", "");
  operand.abs = unwrap(text, "|", "|") || unwrap(text, "abs(", ")");
  operand.sext = unwrap(text, "sext(", ")");
  unwrap(text, "lit(", ")");
  if (parse_number(text, operand) || parse_register(text, operand)) return operand;
  if (!text.starts_with("src_")) return std::nullopt;
  operand.kind = OperandKind::Symbol;
  operand.symbol = text;
  return operand;
}

Modifier parse_modifier(std::string_view token) {
  const size_t end = std::min(token.find_first_of(":("), token.size());
  std::string_view rest = token.substr(end);
  if (!unwrap(rest, ":", "")) unwrap(rest, "(", ")");
  Modifier modifier{std::string(token.substr(0, end)), std::string(rest), {}};
  unwrap(rest, "[", "]");
  for (const std::string_view item : split(rest))
    if (const auto number = parse_integer(item)) modifier.values.push_back(*number);
  return modifier;
}

Instruction parse_half(std::string_view text) {
  Instruction instruction;
  instruction.text = text;
  for (const std::string_view token : split(text)) {
    if (instruction.mnemonic.empty()) {
      instruction.mnemonic = token;
    } else if (auto operand = parse_operand(token)) {
      instruction.operands.push_back(std::move(*operand));
    } else if (token != "|") {
      instruction.modifiers.push_back(parse_modifier(token));
    }
  }
  return instruction;
}

}  // namespace

const Modifier* Instruction::find(std::string_view name) const {
  for (const Modifier& modifier : modifiers)
    if (modifier.name == name) return &modifier;
  return nullptr;
}

int64_t Instruction::value(std::string_view name, int64_t absent, size_t position) const {
  const Modifier* modifier = find(name);
  return modifier && position < modifier->values.size() ? modifier->values[position] : absent;
}

Instruction parse_instruction(std::string_view text) {
  text = trimmed(text);
  const size_t separator = text.find("::");
  Instruction instruction = parse_half(text.substr(0, separator));
  instruction.text = text;
  if (separator != std::string_view::npos)
    instruction.paired.push_back(parse_half(trimmed(text.substr(separator + 2))));
  return instruction;
}

}  // namespace rocke::isa
