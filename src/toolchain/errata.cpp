#include "toolchain/errata.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "support/format.h"
#include "support/text.h"

namespace rocke {
namespace {

constexpr int kLongestWait = 20;

bool has_errata(const Target& target) {
  return target.has(Feature::Cdna3) || target.has(Feature::Cdna4);
}

bool is_mfma(const isa::Instruction& instruction) {
  return instruction.mnemonic.starts_with("v_mfma") && instruction.operands.size() > 3;
}

bool overlap(const isa::Operand& a, const isa::Operand& b) {
  return a.kind == b.kind && a.index < b.index + b.count && b.index < a.index + a.count;
}

// Of the products in the op table. A pass is four cycles.
int passes_of(const isa::Instruction& mfma) {
  const bool eight_bit = mfma.mnemonic.ends_with("f8f6f4") &&
                         std::max(mfma.operands[1].count, mfma.operands[2].count) == 8;
  const int passes = mfma.operands[0].count == 16 ? 8 : 4;
  return eight_bit || mfma.mnemonic.ends_with("_f32") ? 2 * passes : passes;
}

// The wait states between an MFMA and a later instruction, where LLVM may give too few.
int wait_states(const isa::Instruction& mfma, const isa::Instruction& later, bool cdna4) {
  const isa::Operand& result = mfma.operands[0];
  const bool slowest = cdna4 && passes_of(mfma) == 16 && !mfma.mnemonic.ends_with("_f32");
  int states = 0;
  for (size_t i = is_mfma(later) ? 1 : 0; i < later.operands.size(); ++i) {
    if (!overlap(result, later.operands[i])) continue;
    if (!is_mfma(later) || i != 3)
      states = std::max(states, slowest ? kLongestWait : 0);
    else if (mfma.mnemonic != later.mnemonic || mfma.operands[1].count != later.operands[1].count ||
             mfma.operands[2].count != later.operands[2].count)
      states = std::max(states, passes_of(mfma) + (cdna4 ? 2 : 1));
  }
  return states;
}

// A compiler's assembly, line by line.
class Listing {
 public:
  explicit Listing(std::string_view text) {
    for (const std::string_view whole : split(text, "\n")) {
      Line& line = lines_.emplace_back(Line{whole});
      const std::string_view code = whole.substr(0, whole.find(';'));
      if (code.starts_with(".LBB")) line.label = label_in(code);
      if (code.size() < 2 || code[0] != '\t' || std::islower(static_cast<uint8_t>(code[1])) == 0)
        continue;
      line.instruction = isa::parse_instruction(code);
      // A far branch names its label in an addition.
      if (const std::string_view to = label_in(code); !to.empty())
        branches_.emplace(to, lines_.size() - 1);
    }
  }

  bool has_unsafe_halves() const {
    return std::ranges::any_of(lines_, selects_halves_unsafely, &Line::instruction);
  }

  // Says whether any were missing.
  bool add_wait_states(bool cdna4) {
    for (size_t i = 0; i < lines_.size(); ++i)
      if (!lines_[i].instruction.operands.empty()) lines_[i].nops = missing(i, cdna4);
    return std::ranges::any_of(lines_, [](const Line& line) { return line.nops > 0; });
  }

  std::string text() const {
    return join(lines_, "\n", [](const Line& line) {
      std::string nops;
      for (int left = line.nops; left > 0; left -= 16)
        nops += format("\ts_nop {}\n", std::min(left, 16) - 1);
      return nops.append(line.text);
    });
  }

 private:
  struct Line {
    std::string_view text, label;
    isa::Instruction instruction;  // with no mnemonic if the line is none
    int nops = 0;                  // to put before it
  };

  static std::string_view label_in(std::string_view code) {
    const size_t start = std::min(code.find(".LBB"), code.size());
    return code.substr(start, code.find_first_not_of("0123456789_", start + 4) - start);
  }

  // The most that any path to the line lacks.
  int missing(size_t index, bool cdna4) const {
    int most = 0;
    std::map<size_t, int> seen;  // the fewest wait states with which a path has taken each branch
    std::vector<std::pair<size_t, int>> paths = {{index, 0}};
    while (!paths.empty()) {
      auto [at, passed] = paths.back();
      paths.pop_back();
      for (bool jumped = at != index || passed > 0; at-- > 0 && passed < kLongestWait;
           jumped = false) {
        const Line& line = lines_[at];
        for (auto [from, end] = branches_.equal_range(line.label); from != end; ++from) {
          const auto [entry, added] = seen.emplace(from->second, passed);
          if (added || std::exchange(entry->second, std::min(entry->second, passed)) > passed)
            paths.emplace_back(from->second + 1, passed);
        }
        const isa::Instruction& earlier = line.instruction;
        if (earlier.mnemonic.empty()) continue;
        if (!jumped && (earlier.mnemonic == "s_branch" || earlier.mnemonic == "s_endpgm")) break;
        if (is_mfma(earlier))
          most = std::max(most, wait_states(earlier, lines_[index].instruction, cdna4) - passed);
        passed += 1 + line.nops;
        if (earlier.mnemonic == "s_nop") passed += static_cast<int>(earlier.operands.at(0).integer);
      }
    }
    return most;
  }

  std::vector<Line> lines_;
  std::multimap<std::string_view, size_t> branches_;  // by the label that they go to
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
  // The encoding VOP3P, and some of its opcodes.
  constexpr uint32_t kVop3p = 0x1a7, kScales = 0x2c, kMixed16 = 0x2d, kMixed32 = 0x2e;
  constexpr uint32_t kPackedFma = 0x30, kPackedAdd = 0x32, kFirstProduct = 0x35;
  constexpr uint32_t kAgprRead = 0x58, kAgprWrite = 0x59;
  const bool cdna4 = target.has(Feature::Cdna4);
  std::map<uint32_t, std::set<uint32_t>> writers, readers;  // of a sum: the kinds, by its register
  size_t scaled_at = 0;
  for (size_t at = 0; at + 8 <= object.size(); at += 4) {
    std::array<uint32_t, 2> words{};
    std::memcpy(words.data(), &object[at], sizeof words);
    if (words[0] >> 23 != kVop3p) continue;
    const uint32_t opcode = words[0] >> 16 & 0x7f, later_halves = words[0] >> 12 & 3;
    if (opcode == kScales) scaled_at = at + 8;
    if (cdna4 &&
        (opcode == kMixed32 || (opcode >= kPackedFma && opcode <= kPackedAdd && later_halves != 0)))
      return true;
    if ((opcode < kFirstProduct && opcode != kMixed16) || opcode == kAgprRead ||
        opcode == kAgprWrite)
      continue;
    const uint32_t formats = (words[0] >> 8 & 7) | words[1] >> 29 << 3 | (at == scaled_at ? 64 : 0);
    const uint32_t kind = opcode << 8 | formats, file = words[0] >> 15 & 1;
    writers[file << 9 | 0x100 | (words[0] & 0xff)].insert(kind);
    readers[file << 9 | (words[1] >> 18 & 0x1ff)].insert(kind);
  }
  return std::ranges::any_of(readers, [&](const auto& sum) {
    const auto written = writers.find(sum.first);
    return written != writers.end() && (sum.second.size() > 1 || written->second != sum.second);
  });
}

std::optional<std::string> mend_errata(const std::string& assembly, const Target& target,
                                       const AssemblyWriter& recompile) {
  if (!has_errata(target)) return std::nullopt;
  const bool cdna4 = target.has(Feature::Cdna4);
  Listing listing(assembly);
  std::string unpacked;
  if (cdna4 && listing.has_unsafe_halves()) {
    unpacked = recompile("-packed-fp32-ops");
    listing = Listing(unpacked);
  }
  if (!listing.add_wait_states(cdna4) && unpacked.empty()) return std::nullopt;
  return listing.text();
}

}  // namespace rocke
