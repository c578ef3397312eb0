#include "machine/dual_issue.h"

#include <algorithm>
#include <cstring>

namespace rocke::machine {
namespace {

// The numbers are those of the encoding. From kFirstOfY on, an opcode fits only Y's field.
enum DualOpcode : uint8_t { kFmac, kFmaak, kFmamk, kSub = 5, kSubrev, kMov = 8, kFirstOfY = 16 };

struct DualRow {
  std::string_view mnemonic;
  int opcode;
  int swapped;  // that which does the same with the sources exchanged, or -1
};

// RDNA 4 also takes the older names of the maximum and the minimum, which come first.
constexpr auto kDualRows = std::to_array<DualRow>({{"v_fmac_f32", kFmac, kFmac},
                                                   {"v_fmaak_f32", kFmaak, kFmaak},
                                                   {"v_fmamk_f32", kFmamk, -1},
                                                   {"v_mul_f32", 3, 3},
                                                   {"v_add_f32", 4, 4},
                                                   {"v_sub_f32", kSub, kSubrev},
                                                   {"v_subrev_f32", kSubrev, kSub},
                                                   {"v_mov_b32", kMov, -1},
                                                   {"v_max_f32", 10, 10},
                                                   {"v_min_f32", 11, 11},
                                                   {"v_max_num_f32", 10, 10},
                                                   {"v_min_num_f32", 11, 11},
                                                   {"v_add_nc_u32", 16, 16},
                                                   {"v_lshlrev_b32", 17, -1},
                                                   {"v_and_b32", 18, 18}});

const DualRow* dual_row(std::string_view mnemonic) {
  const auto* found = std::ranges::find(kDualRows, mnemonic, &DualRow::mnemonic);
  return found == kDualRows.end() ? nullptr : found;
}

bool is_plain(const Operand& operand) {
  const bool named = operand.kind == Operand::Kind::Physical && operand.file == File::Sgpr &&
                     operand.value >= mc::kNamedSgprs;
  return operand.flags == 0 && (operand.is_integer() || (operand.is_register() && !named));
}

Half as_written(const Instruction& instruction, int opcode) {
  const auto& x = instruction.slots;
  switch (opcode) {
    case kFmac: return {opcode, x[0], x[1], x[2], x[0]};
    case kFmaak: return {opcode, x[0], x[1], x[2], {}, x[3]};
    case kFmamk: return {opcode, x[0], x[1], {}, x[3], x[2]};
    default: return {opcode, x[0], x[1], x[2]};
  }
}

// The rules that no choice of VGPRs changes.
bool share_the_scalar_bus(const Half& a, const Half& b) {
  Operand literal;
  for (const Half* half : {&a, &b}) {
    const bool long_first = half->first.is_integer() && !is_inline(half->first);
    for (const Operand& each : {long_first ? half->first : Operand(), half->constant}) {
      if (!each) continue;
      if (literal && number(each.value) != literal) return false;
      literal = number(each.value);
    }
  }
  return !(literal && a.first.in(File::Sgpr) && b.first.in(File::Sgpr) && a.first != b.first);
}

}  // namespace

bool Half::may_be_x() const { return opcode < kFirstOfY; }

Instruction Half::instruction(const Kernel& kernel) const {
  const std::string_view name = std::ranges::find(kDualRows, opcode, &DualRow::opcode)->mnemonic;
  switch (opcode) {
    case kMov: return kernel.make(name, {result, first});
    case kFmaak: return kernel.make(name, {result, first, second, constant});
    case kFmamk: return kernel.make(name, {result, first, constant, addend});
    default: return kernel.make(name, {result, first, second});
  }
}

Halves::Halves(const Instruction& instruction) {
  if (!instruction.on(Unit::Vector) || !instruction.form->modifiers.empty() ||
      !std::ranges::all_of(instruction.operands(), is_plain))
    return;
  const auto offer = [&](Half half, int swapped) {
    if (!half.second || half.second.in(File::Vgpr)) ways[count++] = half;
    if (swapped < 0 || !half.first.in(File::Vgpr)) return;
    half.opcode = swapped;
    std::swap(half.first, half.second);
    ways[count++] = half;
  };
  const auto& x = instruction.slots;
  const bool fma = instruction.form->mnemonic == "v_fma_f32";
  if (const DualRow* row = dual_row(instruction.form->mnemonic))
    offer(as_written(instruction, row->opcode), row->swapped);
  else if (fma && x[3] == x[0])
    offer({kFmac, x[0], x[1], x[2], x[0]}, kFmac);
  else if (fma && x[3].is_integer())
    offer({kFmaak, x[0], x[1], x[2], {}, x[3]}, kFmaak);
  else if (fma && x[3].in(File::Vgpr) && x[1].is_integer() != x[2].is_integer())
    offer({kFmamk, x[0], x[1 + x[1].is_integer()], {}, x[3], x[1 + x[2].is_integer()]}, -1);
}

bool may_issue_together(const Kernel& kernel, const Half& x, const Half& y) {
  const auto apart = [](const Operand& a, const Operand& b, int banks) {
    return !a.in(File::Vgpr) || !b.in(File::Vgpr) || (a.value - b.value) % banks != 0;
  };
  const auto sources_fit = [&](const Operand& a, const Operand& b) {
    return apart(a, b, kernel.rules().dual_banks) ||
           (a == b && kernel.target->isa->dual_shares_sources);
  };
  return x.may_be_x() && apart(x.result, y.result, 2) && apart(x.addend, y.addend, 2) &&
         sources_fit(x.first, y.first) && sources_fit(x.second, y.second) && x.result != y.first &&
         x.result != y.second && x.result != y.addend && share_the_scalar_bus(x, y);
}

Parities::Parities(const Kernel& kernel) : kernel_(kernel), sizes_(kernel.registers.size() + 1, 1) {
  for (int i = 0; i < std::ssize(sizes_); ++i) links_.push_back({i, false});
  sizes_[0] = INT32_MAX / 2;  // so that it stays a root
}

Parities::Link Parities::root(Link from) const {
  while (links_[from.to].to != from.to)
    from = {links_[from.to].to, from.odd != links_[from.to].odd};
  return from;
}

bool Parities::set_apart(const Operand& a, const Operand& b, std::vector<int>& joined) {
  if (!a.in(File::Vgpr) || !b.in(File::Vgpr)) return true;
  const auto root_of = [&](const Operand& reg) {
    const int pin = reg.kind == Operand::Kind::Virtual ? kernel_.registers[reg.id].pin : 0;
    return root({pin < 0 ? reg.id + 1 : 0, (reg.value + std::max(pin, 0)) % 2 != 0});
  };
  Link small = root_of(a), large = root_of(b);
  if (small.to == large.to) return small.odd != large.odd;
  if (sizes_[small.to] > sizes_[large.to]) std::swap(small, large);
  links_[small.to] = {large.to, small.odd == large.odd};
  sizes_[large.to] += sizes_[small.to];
  joined.push_back(small.to);
  return true;
}

bool Parities::pair(const Halves& a, const Halves& b) {
  const bool shares = kernel_.target->isa->dual_shares_sources;
  std::vector<int> joined;
  const auto sources = [&](const Operand& x, const Operand& y) {
    return (shares && x == y) || set_apart(x, y, joined);
  };
  for (const Half& x : a) {
    for (const Half& y : b) {
      if (!(x.may_be_x() || y.may_be_x()) || !share_the_scalar_bus(x, y)) continue;
      if (set_apart(x.result, y.result, joined) && set_apart(x.addend, y.addend, joined) &&
          sources(x.first, y.first) && sources(x.second, y.second))
        return true;
      for (; !joined.empty(); joined.pop_back()) {
        const int undone = joined.back();
        sizes_[links_[undone].to] -= sizes_[undone];
        links_[undone] = {undone, false};
      }
    }
  }
  return false;
}

void Parities::store(Kernel& kernel) const {
  for (int id = 0; id < std::ssize(kernel.registers); ++id) {
    const Link found = root({id + 1, false});
    kernel.registers[id].parity_group = sizes_[found.to] > 1 ? found.to : -1;
    kernel.registers[id].odd = found.odd;
  }
}

void encode_pair(const Kernel& kernel, const Instruction& x, const Instruction& y,
                 std::string& code) {
  std::array<uint32_t, 3> words = {0b110010U << 26};
  size_t length = 2;
  std::string move;
  for (const int side : {0, 1}) {
    const Instruction& instruction = side == 0 ? x : y;
    const Half half = as_written(instruction, dual_row(instruction.form->mnemonic)->opcode);
    // LLVM's encoding of a move has the first source's nine bits, and then any literal.
    const Instruction sample = kernel.make("v_mov_b32", {half.result, half.first});
    move.clear();
    mc::InstructionTable::of(*kernel.target).encode(*sample.form, sample.operands(), 0, move);
    std::array<uint32_t, 2> encoded{};
    std::memcpy(encoded.data(), move.data(), move.size());
    if (half.constant) encoded[1] = static_cast<uint32_t>(half.constant.value);
    if (half.constant || move.size() > 4) words[(length = 3) - 1] = encoded[1];
    const auto second =
        static_cast<uint32_t>((half.opcode == kFmamk ? half.addend : half.second).value);
    const auto result = static_cast<uint32_t>(half.result.value);
    words[side] |= (encoded[0] & 0x1ff) | second << 9;
    words[0] |= static_cast<uint32_t>(half.opcode) << (side == 0 ? 22 : 17);
    words[1] |= side == 0 ? result << 24 : result / 2 << 17;
  }
  code.append(reinterpret_cast<const char*>(words.data()), 4 * length);
}

}  // namespace rocke::machine
