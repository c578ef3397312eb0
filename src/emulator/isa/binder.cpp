#include "emulator/isa/binder.h"

#include <algorithm>

#include "emulator/sanitizer/undefined.h"

namespace rocke::emu {
namespace {

using isa::OperandKind;

uint64_t float_constant(double value, Type type) {
  // The one inline constant that does not print exactly.
  constexpr uint64_t kInverseTwoPi = 0x3fc45f306dc9c882;
  const bool inverse_two_pi = value > 0.15 && value < 0.16;
  if (inverse_two_pi) value = std::bit_cast<double>(kInverseTwoPi);
  if (type == Type::F16 || type == Type::F16Pair) return encode_float(value, kF16);
  const uint32_t single = as_bits(static_cast<float>(value));
  if (type == Type::Bf16 || type == Type::Bf16Pair) return single >> 16;
  return bits_of(type) == 64 ? std::bit_cast<uint64_t>(value) : single;
}

// A literal has 32 bits: the top of a double, or the bottom of an integer.
uint64_t integer_constant(const isa::Operand& operand, Type type) {
  const auto value = static_cast<uint64_t>(operand.integer);
  if (type == Type::Bit) return value;
  if (bits_of(type) < 64) return static_cast<uint32_t>(value);
  if (!operand.literal || value >> 32 != 0) return value;
  if (type == Type::F64) return value << 32;
  return type == Type::I64 ? static_cast<uint64_t>(int64_t{static_cast<int32_t>(value)}) : value;
}

Source symbol_source(const std::string& symbol, Type type) {
  if (symbol == "src_scc") return {Source::Kind::Scalar, 1, kScc};
  const bool shared = symbol.starts_with("src_shared_");
  if (!shared && !symbol.starts_with("src_private_"))
    unsupported(format("the emulator does not have the operand {}", symbol));
  const uint64_t value =
      (shared ? kLdsAperture : kScratchAperture) | (symbol.ends_with("_limit") ? ~0U : 0);
  return {.constant = value & low_bits(bits_of(type))};
}

uint8_t halves(const isa::Operand& operand) {
  return operand.half == isa::RegisterHalf::Whole ? 3 : static_cast<uint8_t>(operand.half);
}

// These only tell the caches what to keep and whom to show it to, which changes no value. The
// sanitizer's memory model reads them for itself.
bool is_cache_policy(const isa::Modifier& modifier) {
  static constexpr std::array<std::string_view, 10> kNames = {"glc", "slc", "dlc", "scc", "sc0",
                                                              "sc1", "nt",  "nv",  "th",  "scope"};
  return std::ranges::find(kNames, modifier.name) != kNames.end();
}

// The text spells out a whole list of op_sel or neg when one element is not its default.
bool is_taken(const isa::Modifier& modifier, uint8_t taken) {
  if (!modifier.name.starts_with("op_sel") && !modifier.name.starts_with("neg")) return taken != 0;
  const int64_t usual = modifier.name == "op_sel_hi";
  for (size_t i = 0; i < modifier.values.size(); ++i)
    if (modifier.values[i] != usual && (taken >> i & 1) == 0) return false;
  return true;
}

}  // namespace

void Source::require_defined(const Wave& wave, uint64_t lanes, const char* use) const {
  if (kind != Kind::Constant) emu::require_defined(wave, reg, count, lanes, use);
}

Binder::Binder(const Program& program, Op& op, const isa::Instruction& instruction)
    : program(program),
      arch(program.arch),
      op(op),
      instruction(instruction),
      name(instruction.mnemonic),
      operands_taken_(instruction.operands.size()),
      modifiers_taken_(instruction.modifiers.size()) {
  for (const char* suffix : {"_dpp", "_sdwa", "_e64", "_e32"}) strip_suffix(name, suffix);
  replace(name, "_num_", "_");
}

const isa::Operand& Binder::operand(size_t i) const {
  if (i >= operand_count()) wrong_operands();
  return instruction.operands[i];
}

bool Binder::is_vector(size_t i) const {
  return operand(i).kind == OperandKind::Vgpr || operand(i).kind == OperandKind::Agpr;
}

const isa::Operand& Binder::take(size_t i, uint8_t part) {
  const isa::Operand& given = operand(i);
  operands_taken_[i] |= part;
  return given;
}

const isa::Modifier* Binder::find(std::string_view modifier) {
  const isa::Modifier* found = instruction.find(modifier);
  if (found) modifiers_taken_[found - instruction.modifiers.data()] = 0xff;
  return found;
}

int64_t Binder::value(std::string_view modifier, int64_t absent, size_t position) {
  const isa::Modifier* found = instruction.find(modifier);
  if (!found || position >= found->values.size()) return absent;
  modifiers_taken_[found - instruction.modifiers.data()] |= 1U << position;
  return found->values[position];
}

uint32_t Binder::immediate() {
  std::ranges::fill(modifiers_taken_, 0xff);
  for (size_t i = 0; i < operand_count(); ++i)
    if (operand(i).kind == OperandKind::Integer) take(i, kValue);
  return instruction.words[0] & 0xffff;
}

void Binder::ignore_operands() {
  std::ranges::fill(modifiers_taken_, 0xff);
  std::ranges::fill(operands_taken_, 0xff);
}

void Binder::require_all_taken() const {
  for (size_t i = 0; i < instruction.modifiers.size(); ++i) {
    const isa::Modifier& modifier = instruction.modifiers[i];
    if (!is_taken(modifier, modifiers_taken_[i]) && !is_cache_policy(modifier))
      unsupported(format("the emulator does not have {}{}{} on this instruction", modifier.name,
                         modifier.text.empty() ? "" : ":", modifier.text));
  }
  for (size_t i = 0; i < operand_count(); ++i) {
    const isa::Operand& given = operand(i);
    const bool absent = is_off(i) || (given.kind == OperandKind::Sgpr && given.index == isa::kNull);
    const int parts = (absent ? 0 : kValue) | given.neg * kNegated | given.abs * kAbsolute |
                      given.sext * kExtended | (given.half == isa::RegisterHalf::High) * kHigh;
    if ((parts & ~operands_taken_[i]) != 0)
      unsupported(format("the emulator does not have this form of operand {}", i));
  }
}

Source Binder::peek(size_t i, Type type) {
  const isa::Operand& given = take(i, kValue);
  const auto count = static_cast<uint8_t>(given.count);
  switch (given.kind) {
    case OperandKind::Off: return {};
    case OperandKind::Integer: return {.constant = integer_constant(given, type)};
    case OperandKind::Float: return {.constant = float_constant(given.real, type)};
    case OperandKind::Symbol: return symbol_source(given.symbol, type);
    case OperandKind::Sgpr:
      if (given.index == isa::kNull) return {};
      if (given.index + count > kScc) wrong_operands();
      return {Source::Kind::Scalar, count, given.index};
    default: break;
  }
  const Descriptor& descriptor = program.descriptor;
  const int first = given.index + (given.kind == OperandKind::Agpr ? descriptor.first_agpr : 0);
  if (first + count > descriptor.vgprs)
    throw Finding{FaultKind::OutOfBounds,
                  format("uses vector register {}, and the kernel's descriptor allocates {}",
                         first + count - 1, descriptor.vgprs)};
  if (bits_of(type) > 32U * count) wrong_operands();
  return {Source::Kind::Vector, count, static_cast<uint16_t>(kFirstVector + first)};
}

Source Binder::source(size_t i, Type type, Role role) {
  const Source found = peek(i, type);
  if (found.kind != Source::Kind::Constant)
    op.reads.push_back({found.reg, found.count, halves(operand(i)), role});
  return found;
}

Source Binder::scalar_source(size_t i, Type type, Role role) {
  if (is_vector(i)) wrong_operands();
  return source(i, type, role);
}

uint16_t Binder::vector_source(size_t i, int count, Role role) {
  if (!is_vector(i) || operand(i).count < count) wrong_operands();
  return source(i, Type::B32, role).reg;
}

uint16_t Binder::vector_result(size_t i, int count) {
  if (!is_vector(i) || operand(i).count < count) wrong_operands();
  const Source found = peek(i);
  op.writes.push_back({found.reg, found.count, halves(operand(i))});
  return found.reg;
}

uint16_t Binder::scalar_result(size_t i, int count) {
  if (operand(i).kind != OperandKind::Sgpr) wrong_operands();
  if (operand(i).index == isa::kNull && count <= 2) return kDiscard;
  if (operand(i).count < count) wrong_operands();
  const Source found = peek(i);
  op.writes.push_back({found.reg, found.count});
  return found.reg;
}

void Binder::reads(int reg, int count) {
  op.reads.push_back({static_cast<uint16_t>(reg), static_cast<uint8_t>(count), 3, Role::Implicit});
}

void Binder::writes(int reg, int count) {
  op.writes.push_back({static_cast<uint16_t>(reg), static_cast<uint8_t>(count), 3, Role::Implicit});
}

void Binder::compares(const Source& left, const Source& right) {
  op.other_side = [left, right](Wave& wave, int reg, int lane) {
    const bool is_left =
        left.kind != Source::Kind::Constant && reg >= left.reg && reg < left.reg + left.count;
    const Source& other = is_left ? right : left;
    const bool upper = reg == (is_left ? left : right).reg + 1;
    if (other.kind == Source::Kind::Vector)
      return wave.v(other.reg + (upper && other.count > 1))[lane];
    return static_cast<uint32_t>(other.scalar(wave) >> (upper ? 32 : 0));
  };
}

void bind_instruction(const Program& program, Op& op, const isa::Instruction& instruction) {
  Binder b(program, op, instruction);
  const std::string& name = b.name;
  if (name.empty()) unsupported("these bytes are no instruction of this GPU");
  bool known = false;
  if (name.find("_movrel") != std::string::npos) {
    known = bind_relative_move(b);
  } else if (name.starts_with("s_")) {
    known = bind_control(b) || bind_scalar_memory(b) || bind_scalar(b) || bind_scalar_float(b);
  } else if (name.starts_with("v_")) {
    known = bind_matrix(b) || bind_cross_lane(b) || bind_six_bit_conversion(b) || bind_vector(b);
  } else if (name.starts_with("ds_")) {
    known = bind_cross_lane(b) || bind_lds(b);
  } else {
    known = bind_vector_memory(b);
  }
  if (!known) unsupported("the emulator does not have this instruction");
  b.require_all_taken();
  if (name.starts_with("v_")) require_modifiers_in_text(instruction, program.arch);
}

bool strip_prefix(std::string& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.erase(0, prefix.size());
  return true;
}

bool strip_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

bool replace(std::string& text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  if (at == std::string::npos) return false;
  text.replace(at, from.size(), to);
  return true;
}

}  // namespace rocke::emu
