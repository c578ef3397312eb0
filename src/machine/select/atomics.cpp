#include <algorithm>

#include "machine/select/selector.h"

namespace rocke::machine {
namespace {

using enum ir::Opcode;

struct AtomicName {
  ir::Opcode code;
  std::string_view global, lds;  // the LDS name ends with its type's letter
};

constexpr auto kAtomics = std::to_array<AtomicName>({
    {AtomicAdd, "add", "add_rtn_u"},
    {AtomicSmin, "smin", "min_rtn_i"},
    {AtomicSmax, "smax", "max_rtn_i"},
    {AtomicUmin, "umin", "min_rtn_u"},
    {AtomicUmax, "umax", "max_rtn_u"},
    {AtomicAnd, "and", "and_rtn_b"},
    {AtomicOr, "or", "or_rtn_b"},
    {AtomicXor, "xor", "xor_rtn_b"},
    {AtomicExchange, "swap", "wrxchg_rtn_b"},
    {AtomicCas, "cmpswap", "cmpst_rtn_b"},
    {AtomicFadd, "add_f", "add_rtn_f"},
});

}  // namespace

Operand Selector::atomic(ir::Opcode code, ir::Type type, const Location& address, Operands data,
                         const Operands& expected, bool returns) {
  const AtomicName& names = *std::ranges::find(kAtomics, code, &AtomicName::code);
  const bool lds = address.space == ir::Space::Lds, swaps = code == AtomicCas;
  const bool packed = code == AtomicFadd && type.count == 2;
  const Operand old = e_.fresh(File::Vgpr, static_cast<int>(data.size()));
  Operands operands = {old, address.lanes};
  const CodeRules& rules = e_.kernel.rules();
  std::string name, modifiers;
  if (lds) {
    name = packed ? format("ds_pk_add_rtn_{}", rocke::name(type.element))
                  : format("ds_{}{}", swaps && !rules.expected_first ? "cmpstore_rtn_b" : names.lds,
                           type.bits());
    // Only an exchange has no form that gives nothing.
    returns |= code == AtomicExchange;
    if (!returns) name.erase(name.find("_rtn"), 4);
    operands.push_back(e_.range(data, File::Vgpr));
    if (swaps)
      operands.insert(operands.end() - rules.expected_first, e_.range(expected, File::Vgpr));
  } else {
    name = packed ? format("global_atomic_pk_add_{}", rocke::name(type.element))
           : code == AtomicFadd
               ? format("global_atomic_add_f{}", type.bits())
               : format("global_atomic_{}{}", names.global, type.bits() == 64 ? "_x2" : "");
    data.insert(data.end(), expected.begin(), expected.end());
    operands.insert(operands.end(), {e_.range(data, File::Vgpr), address.base});
    modifiers = returns ? rules.atomic_returning : rules.atomic;
  }
  const std::span used = std::span(operands).subspan(returns ? 0 : 1);
  if (mc::InstructionTable::of(*e_.kernel.target).find({name, used, modifiers}) == nullptr)
    return {};
  e_.push(e_.kernel.make(name, used, modifiers, address.offset)).buffer =
      lds ? lds_ : Instruction::kAnyBuffer;
  return old;
}

// Each lane swaps in the sum until no other has come between.
void Selector::add_by_swapping(const Op& op, const Location& address) {
  const ValueId value = op.results[0];
  const ir::Type type = type_of(value);
  const Operand guess = e_.fresh(File::Vgpr, type.bits() / 32), top = e_.kernel.add_label();
  const Operand exec = e_.kernel.exec(), saved = e_.fresh_mask();
  e_.copy(guess, Operands(guess.count, number(0)));
  e_.mark(Instruction::Kind::Copy, {saved, exec});
  e_.open(true);
  e_.claim(guess);
  e_.mark(Instruction::Kind::Label, {top});
  values_[value] = unpack(guess, type);
  const Operands expected = words(value);
  const Op sum{Fadd, {value, op.operands[1]}, {}, {value}};
  Operands sums;
  for (size_t i = 0; i < type.count; ++i) sums.push_back(compute(sum, i));
  values_[value].clear();
  round_to_result(sum, sums);
  const Operand found = atomic(AtomicCas, type, address, words(value), expected, true);
  const Operand missed = e_.compare(format("v_cmp_ne_u{}", type.bits()), found, guess);
  e_.mark(Instruction::Kind::Copy, {guess, found});
  e_.op(e_.kernel.for_masks("s_and"), {exec, missed, exec});
  e_.op("s_cbranch_scc1", {top});
  e_.append(e_.close());
  e_.mark(Instruction::Kind::Copy, {exec, saved});
  e_.claim(guess);
  values_[value] = unpack(guess, type);
}

bool Selector::select_atomic(const Op& op) {
  if (std::ranges::count(kAtomics, op.code, &AtomicName::code) == 0) return false;
  const ir::Type type = type_of(op.results[0]);
  const Location address = address_of(op.operands[0], 0, 8);
  const Operands data = words(op.operands.back());
  const Operands expected = op.code == AtomicCas ? words(op.operands[1]) : Operands();
  if (const Operand old =
          atomic(op.code, type, address, data, expected, origins_[op.results[0]].uses > 0))
    result(op) = unpack(old, type);
  else if (op.code == AtomicFadd)
    add_by_swapping(op, address);
  else
    return false;
  return true;
}

}  // namespace rocke::machine
