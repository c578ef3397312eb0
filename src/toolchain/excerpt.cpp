#include "toolchain/errata.h"

#include <llvm/Object/ObjectFile.h>

#include <algorithm>
#include <cstring>

namespace rocke {
namespace {

// CDNA's encoding VOP3P, and some of its opcodes.
constexpr uint32_t kVop3p = 0x1a7, kScales = 0x2c, kMixed16 = 0x2d, kMixed32 = 0x2e;
constexpr uint32_t kPackedFma = 0x30, kPackedAdd = 0x32, kFirstProduct = 0x35;
constexpr uint32_t kAgprRead = 0x58, kAgprWrite = 0x59;
constexpr uint32_t kNop = 0xbf800000, kEndProgram = 0xbf810000;

using Words = std::vector<uint32_t>;

Words words_of_code(std::span<const char> object) {
  Words words;
  const auto file = llvm::expectedToOptional(
      llvm::object::ObjectFile::createELFObjectFile({{object.data(), object.size()}, "kernel"}));
  if (!file) return words;
  for (const llvm::object::SectionRef& section : (*file)->sections()) {
    if (!section.isText()) continue;
    const llvm::StringRef bytes = llvm::cantFail(section.getContents());
    for (size_t at = 0; at + 4 <= bytes.size(); at += 4)
      std::memcpy(&words.emplace_back(), &bytes.data()[at], 4);
  }
  return words;
}

// In words, of the CDNA instruction that starts with this one.
size_t length_of(uint32_t word) {
  constexpr uint32_t kSdwa = 249, kDpp = 250, kLiteral = 255;
  if (word >> 30 == 3) return word >> 16 == (kVop3p << 7 | kScales) ? 4 : 2;
  if (word >> 31 == 0) {
    const uint32_t source = word & 0x1ff, opcode = word >> 25;
    const bool constant = opcode == 0x17 || opcode == 0x18 || opcode == 0x24 || opcode == 0x25;
    return source == kSdwa || source == kDpp || source == kLiteral || constant ? 2 : 1;
  }
  constexpr uint32_t kSopk = 0x160, kSetRegister = 0x174, kSop1 = 0x17d, kSopc = 0x17e;
  const uint32_t encoding = word >> 23;
  if (encoding >= kSopk && encoding != kSop1 && encoding != kSopc)
    return encoding == kSetRegister ? 2 : 1;
  return (word & 0xff) == kLiteral || (encoding != kSop1 && (word >> 8 & 0xff) == kLiteral) ? 2 : 1;
}

// The word that the instruction at `at` may jump to. A far jump adds to what s_getpc gave.
std::optional<size_t> target_of(const Words& words, size_t at, const InstructionSet& isa) {
  const uint32_t opcode = (words[at] >> 16) - (kNop >> 16);
  if (opcode < 64 && (isa.branch_opcodes >> opcode & 1) != 0)
    return at + 1 + static_cast<int16_t>(words[at]);
  if (at == 0 || at + 1 == words.size() || (words[at - 1] & 0xff80ff00) != isa.get_pc) return {};
  return at + static_cast<int32_t>(words[at + 1]) / 4;
}

// Differs between any two kinds of MFMA, and is 0 for other instructions.
uint32_t kind_of_mfma(std::span<const uint32_t> words) {
  if (words[0] >> 23 != kVop3p) return 0;
  const uint32_t first = words[words.size() - 2], opcode = first >> 16 & 0x7f;
  if ((opcode < kFirstProduct && opcode != kMixed16) || opcode == kAgprRead || opcode == kAgprWrite)
    return 0;
  return opcode << 9 | words.size() << 6 | words.back() >> 29 << 3 | (first >> 8 & 7);
}

bool is_suspect(uint32_t word) {
  const uint32_t opcode = word >> 16 & 0x7f, later_halves = word >> 12 & 3;
  return word >> 23 == kVop3p &&
         (opcode == kMixed32 ||
          (opcode >= kPackedFma && opcode <= kPackedAdd && later_halves != 0));
}

// Finds the words on a path from a result, through a branch's target or a change of MFMA, to a use.
class JoinFinder {
 public:
  JoinFinder(const Words& words, const InstructionSet& isa)
      : words_(words), isa_(isa), near_(words.size()) {
    for (size_t at = 0; at < words.size(); at += length_of(words[at])) starts_.push_back(at);
    pending_.resize(starts_.size());
  }

  std::vector<bool> run() && {
    std::vector<size_t> joins;
    for (size_t i = 0, last_kind = 0; i < starts_.size(); ++i) {
      const uint32_t kind = kind_of_mfma(instruction(i));
      if (kind == 0) continue;
      if (pending_[i] > 0 && kind != last_kind) joins.push_back(i);
      last_kind = kind;
      spread(i, kLongestWait + 1);
    }
    for (size_t i = 0; i < starts_.size(); ++i) {
      const auto to = jump(i);
      if (!to) continue;
      mark(i, -1);
      joins.push_back(*to);
    }
    for (const size_t join : joins) {
      mark(join - 1, -1);
      mark(join, 1);
    }
    return std::move(near_);
  }

 private:
  std::span<const uint32_t> instruction(size_t i) const {
    const size_t end = i + 1 < starts_.size() ? starts_[i + 1] : words_.size();
    return {&words_[starts_[i]], end - starts_[i]};
  }

  int wait_states(size_t i) const {
    const uint32_t word = words_[starts_[i]];
    return 1 + static_cast<int>(word >> 16 == kNop >> 16 ? word & 15 : 0);
  }

  std::optional<size_t> jump(size_t i) const {
    const auto to = target_of(words_, starts_[i], isa_);
    if (!to) return std::nullopt;
    return std::ranges::lower_bound(starts_, *to) - starts_.begin();
  }

  void spread(size_t i, int left) {
    for (; i < starts_.size() && left > pending_[i]; ++i) {
      pending_[i] = left;
      left -= wait_states(i);
      if (const auto to = jump(i)) spread(*to, left);
    }
  }

  void mark(size_t i, int direction) {
    for (int passed = 0; i < starts_.size(); i += direction) {
      if (passed >= (pending_[i] > 0 ? kLongestWait : kShortWait)) break;
      std::fill_n(near_.begin() + static_cast<ptrdiff_t>(starts_[i]), instruction(i).size(), true);
      passed += wait_states(i);
    }
  }

  const Words& words_;
  const InstructionSet& isa_;
  std::vector<size_t> starts_;  // of the instructions
  std::vector<int> pending_;    // for each, the most wait states that an MFMA may have left there
  std::vector<bool> near_;
};

}  // namespace

std::vector<isa::Instruction> decode_object(std::span<const char> object, const Target& target) {
  const Words words = words_of_code(object);
  return isa::decode({reinterpret_cast<const uint8_t*>(words.data()), 4 * words.size()}, 0,
                     target.name, target.wave_size);
}

Excerpt excerpt_for_errata(std::span<const char> object, const Target& target) {
  const InstructionSet& set = *target.isa;
  const Words words = words_of_code(object);
  const std::vector<bool> near =
      set.wait_states ? JoinFinder(words, set).run() : std::vector(words.size(), true);
  Words kept;
  std::vector<size_t> places;  // of those, among all words
  for (size_t at = 0; at < words.size(); ++at) {
    if (!near[at] && (at == 0 || !near[at - 1])) continue;
    kept.push_back(near[at] ? words[at] : kEndProgram);
    places.push_back(at);
  }

  Excerpt excerpt{.suspect = std::ranges::any_of(words, is_suspect)};
  if (kept.empty()) return excerpt;
  excerpt.code = isa::decode({reinterpret_cast<const uint8_t*>(kept.data()), 4 * kept.size()}, 0,
                             target.name, target.wave_size);
  const auto place = [&](const isa::Instruction& each) { return places[each.address / 4]; };
  for (size_t i = 0; i < excerpt.code.size(); ++i)
    if (const auto to = target_of(words, place(excerpt.code[i]), set))
      excerpt.branches.emplace(
          std::ranges::lower_bound(excerpt.code, *to, {}, place) - excerpt.code.begin(), i);
  return excerpt;
}

}  // namespace rocke
