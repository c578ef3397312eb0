#include "toolchain/errata.h"

#include <algorithm>
#include <bitset>
#include <cctype>
#include <utility>

#include "support/format.h"
#include "support/text.h"
#include "toolchain/instruction_table.h"
#include "toolchain/wait_states.h"

namespace rocke {
namespace {

bool may_lack_waits(const Target& target) {
  return target.isa->wait_states ||
         mc::InstructionTable::of(target).has_erratum("valu-trans-use-hazard");
}

bool any_missing(const std::vector<int>& missing) {
  return std::ranges::any_of(missing, [](int states) { return states > 0; });
}

// A compiler's assembly, line by line.
struct Listing {
  explicit Listing(std::string_view text) {
    std::map<std::string_view, size_t> labels;
    std::vector<std::pair<std::string_view, size_t>> uses;
    for (const std::string_view whole : split(text, "\n")) {
      const std::string_view line = whole.substr(0, whole.find(';'));
      const bool instruction =
          line.size() > 1 && line[0] == '\t' && std::islower(static_cast<uint8_t>(line[1])) != 0;
      if (line.starts_with(".LBB")) labels[label_in(line)] = lines.size();
      // A far branch names its label in an addition.
      if (instruction && !label_in(line).empty()) uses.emplace_back(label_in(line), lines.size());
      lines.push_back(whole);
      code.push_back(instruction ? isa::parse_instruction(line) : isa::Instruction{});
    }
    for (const auto& [label, from] : uses) branches.emplace(labels.at(label), from);
  }

  static std::string_view label_in(std::string_view line) {
    const size_t start = std::min(line.find(".LBB"), line.size());
    return line.substr(start, line.find_first_not_of("0123456789_", start + 4) - start);
  }

  std::string with_waits(const std::vector<int>& missing, bool by_nops) const {
    std::string text;
    for (size_t i = 0; i < lines.size(); ++i) {
      for (int left = missing[i]; left > 0; left -= 16)
        text +=
            by_nops ? format("\ts_nop {}\n", std::min(left, 16) - 1) : "\ts_waitcnt_depctr 0xfff\n";
      text.append(lines[i]).append(i + 1 < lines.size() ? "\n" : "");
    }
    return text;
  }

  std::vector<std::string_view> lines;
  std::vector<isa::Instruction> code;  // with no mnemonic where the line is no instruction
  Branches branches;
};

bool is_vgpr(const isa::Operand& operand) { return operand.kind == isa::OperandKind::Vgpr; }

bool pairs_one_parity(const isa::Instruction& first) {
  if (first.paired.empty()) return false;
  const auto &a = first.operands, &b = first.paired[0].operands;
  for (size_t i = 1; i < std::min({a.size(), b.size(), size_t{3}}); ++i)
    if (is_vgpr(a[i]) && is_vgpr(b[i]) && a[i].index % 2 == b[i].index % 2) return true;
  return false;
}

// One half of a dual-issue instruction, as a line of its own.
std::string alone(std::string_view half) {
  half.remove_prefix(half.find("v_dual_") + std::string_view("v_dual_").size());
  half = half.substr(0, half.find_last_not_of(' ') + 1);
  return format("\tv_{}{}", half, half.starts_with("cndmask") ? ", vcc_lo" : "");
}

// The halves were two instructions once, so at most one reads the other's result register.
std::string without_unsafe_pairs(const Listing& listing) {
  std::string text;
  for (size_t i = 0; i < listing.lines.size(); ++i) {
    if (i > 0) text += '\n';
    const isa::Instruction& pair = listing.code[i];
    const std::string_view line = listing.lines[i];
    if (!pairs_one_parity(pair)) {
      text += line;
      continue;
    }
    const size_t middle = line.find("::");
    std::string first = alone(line.substr(0, middle));
    std::string second = alone(line.substr(middle, line.find(';') - middle));
    if (std::ranges::any_of(pair.paired[0].operands, [&](const isa::Operand& operand) {
          return is_vgpr(operand) && operand.index == pair.operands[0].index;
        }))
      std::swap(first, second);
    text += format("{}\n{}", first, second);
  }
  return text;
}

}  // namespace

bool pairs_lose_interlock(const Target& target) {
  return target.isa && target.isa->code && target.isa->code->dual_banks == 2;
}

// It takes no notice of order, so it holds for every path. A spilled SGPR returns by v_readlane.
bool may_shift_one_lane(std::span<const char> object, const Target& target) {
  const std::vector<isa::Instruction> code = decode_object(object, target);
  std::bitset<256> of_one_lane, before;
  const auto marked = [&](const isa::Operand& operand) {
    for (int i = 0; operand.kind == isa::OperandKind::Sgpr && i < operand.count; ++i)
      if (of_one_lane[operand.index + i]) return true;
    return false;
  };
  do {
    before = of_one_lane;
    for (const isa::Instruction& each : code) {
      const std::string_view name = each.mnemonic;
      const auto& operands = each.operands;
      const bool reads =
          !operands.empty() && std::any_of(operands.begin() + 1, operands.end(), marked);
      if (reads && name.starts_with("s_lshl") && name.ends_with("_add_u32")) return true;
      if (name.starts_with("v_readfirstlane") || name.starts_with("v_readlane") ||
          (reads && name.starts_with("s_mov_")))
        for (int i = 0; i < operands[0].count; ++i) of_one_lane.set(operands[0].index + i);
    }
  } while (of_one_lane != before);
  return false;
}

bool selects_halves_unsafely(const isa::Instruction& instruction) {
  const auto high = [&](size_t source) { return instruction.value("op_sel", 0, source) != 0; };
  if (instruction.mnemonic == "v_pk_fma_f32") return high(1) || high(2);
  return (instruction.mnemonic == "v_pk_mul_f32" || instruction.mnemonic == "v_pk_add_f32") &&
         high(1) && !high(0);
}

bool may_meet_errata(std::span<const char> object, const Target& target) {
  if (pairs_lose_interlock(target) &&
      std::ranges::any_of(decode_object(object, target), pairs_one_parity))
    return true;
  if (!may_lack_waits(target)) return false;
  const Excerpt excerpt = excerpt_for_errata(object, target);
  return (target.isa->drops_low_lane && excerpt.suspect) ||
         any_missing(missing_wait_states(excerpt.code, excerpt.branches, target));
}

std::optional<std::string> mend_errata(const std::string& assembly, const Target& target,
                                       const AssemblyWriter& recompile) {
  Listing listing(assembly);
  std::optional<std::string> changed;
  if (target.isa->drops_low_lane && std::ranges::any_of(listing.code, selects_halves_unsafely))
    changed = recompile("-packed-fp32-ops");
  else if (pairs_lose_interlock(target) && std::ranges::any_of(listing.code, pairs_one_parity))
    changed = without_unsafe_pairs(listing);
  if (!may_lack_waits(target)) return changed;
  if (changed) listing = Listing(*changed);
  const std::vector<int> missing = missing_wait_states(listing.code, listing.branches, target);
  if (!any_missing(missing)) return changed;
  return listing.with_waits(missing, target.isa->wait_states.has_value());
}

}  // namespace rocke
