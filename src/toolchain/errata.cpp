#include "toolchain/errata.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "support/format.h"
#include "support/text.h"
#include "toolchain/instruction_table.h"
#include "toolchain/wait_states.h"

namespace rocke {
namespace {

bool has_errata(const Target& target) {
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

}  // namespace

bool selects_halves_unsafely(const isa::Instruction& instruction) {
  const auto high = [&](size_t source) { return instruction.value("op_sel", 0, source) != 0; };
  if (instruction.mnemonic == "v_pk_fma_f32") return high(1) || high(2);
  return (instruction.mnemonic == "v_pk_mul_f32" || instruction.mnemonic == "v_pk_add_f32") &&
         high(1) && !high(0);
}

bool may_meet_errata(std::span<const char> object, const Target& target) {
  if (!has_errata(target)) return false;
  const Excerpt excerpt = excerpt_for_errata(object, target);
  return (target.isa->drops_low_lane && excerpt.suspect) ||
         any_missing(missing_wait_states(excerpt.code, excerpt.branches, target));
}

std::optional<std::string> mend_errata(const std::string& assembly, const Target& target,
                                       const AssemblyWriter& recompile) {
  if (!has_errata(target)) return std::nullopt;
  Listing listing(assembly);
  std::string unpacked;
  if (target.isa->drops_low_lane && std::ranges::any_of(listing.code, selects_halves_unsafely)) {
    unpacked = recompile("-packed-fp32-ops");
    listing = Listing(unpacked);
  }
  const std::vector<int> missing = missing_wait_states(listing.code, listing.branches, target);
  if (!any_missing(missing) && unpacked.empty()) return std::nullopt;
  return listing.with_waits(missing, target.isa->wait_states.has_value());
}

}  // namespace rocke
