// LLVM's AMDGPU headers are not installed, so operand roles come from the printed form.
#include <algorithm>

#include "support/parse.h"
#include "toolchain/decoder.h"
#include "toolchain/tokens.h"

namespace rocke::isa {
namespace {

constexpr std::string_view kSeparators = " ,\t";

bool parse_number(std::string_view text, Operand& operand) {
  if (const auto integer = find_integer(text)) {
    operand.kind = OperandKind::Integer;
    operand.integer = *integer;
    operand.literal = text.starts_with("0x");
    return true;
  }
  const auto real = rocke::parse_number<double>(text);
  operand.kind = OperandKind::Float;
  operand.real = real.value_or(0);
  return real.has_value();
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

  if (strip(text, "", ".l")) operand.half = RegisterHalf::Low;
  if (strip(text, "", ".h")) operand.half = RegisterHalf::High;
  OperandKind kind = OperandKind::Sgpr;
  int base = 0;
  if (strip(text, "ttmp")) {
    base = kTtmp;
  } else if (strip(text, "v")) {
    kind = OperandKind::Vgpr;
  } else if (strip(text, "a")) {
    kind = OperandKind::Agpr;
  } else if (!strip(text, "s")) {
    return false;
  }
  const size_t colon = strip(text, "[", "]") ? text.find(':') : std::string_view::npos;
  const auto first = find_integer(text.substr(0, colon));
  const auto last = colon == std::string_view::npos ? first : find_integer(text.substr(colon + 1));
  // Unsigned, since a number past any register may wrap.
  const auto number = [](int64_t value) { return static_cast<uint64_t>(value); };
  return first && last && found(kind, base + number(*first), number(*last) - number(*first) + 1);
}

std::optional<Operand> parse_operand(std::string_view text) {
  Operand operand;
  if (text == "off") return operand;
  if (parse_number(text, operand)) return operand;
  operand.neg = strip(text, "neg(", ")") || strip(text, "-");
  operand.abs = strip(text, "|", "|") || strip(text, "abs(", ")");
  operand.sext = strip(text, "sext(", ")");
  strip(text, "lit(", ")");
  if (parse_number(text, operand) || parse_register(text, operand)) return operand;
  if (!text.starts_with("src_")) return std::nullopt;
  operand.kind = OperandKind::Symbol;
  operand.symbol = text;
  return operand;
}

Modifier parse_modifier(std::string_view token) {
  const size_t end = std::min(token.find_first_of(":("), token.size());
  std::string_view rest = token.substr(end);
  if (!strip(rest, ":")) strip(rest, "(", ")");
  Modifier modifier{std::string(token.substr(0, end)), std::string(rest), {}};
  strip(rest, "[", "]");
  for (const std::string_view item : tokens(rest, kSeparators))
    if (const auto number = find_integer(item)) modifier.values.push_back(*number);
  return modifier;
}

Instruction parse_half(std::string_view text) {
  Instruction instruction;
  instruction.text = text;
  for (const std::string_view token : tokens(text, kSeparators)) {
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
