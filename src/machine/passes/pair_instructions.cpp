// First the pairs that the scheduler meant, and then any that are left within a few instructions.
#include <algorithm>

#include "machine/dual_issue.h"
#include "machine/passes.h"

namespace rocke::machine {
namespace {

constexpr size_t kPairingReach = 8;  // instructions that a half may move past
constexpr size_t kResultDelay = 3;   // those that issue before a vector result is ready

bool reads_result(const Instruction& reader, const Instruction& writer) {
  bool found = false;
  writer.each(writer.writes(),
              [&](const Operand& reg) { found = found || reader.touches(reader.reads(), reg); });
  return found;
}

bool may_pass(const Instruction& half, const Instruction& earlier) {
  return !reads_result(half, earlier) &&
         !earlier.touches(earlier.reads() | earlier.writes(), half.slots[0]);
}

// Rewrites two neighbours as X and Y, if they can be.
bool make_pair(const Kernel& kernel, Instruction& first, Instruction& second, const Halves& a,
               const Halves& b, bool write) {
  if (reads_result(second, first)) return false;
  for (const Half& early : a) {
    for (const Half& late : b) {
      const bool in_order = may_issue_together(kernel, early, late);
      if (!in_order && !may_issue_together(kernel, late, early)) continue;
      if (!write) return true;
      const uint32_t line = first.line;
      first = (in_order ? early : late).instruction(kernel);
      second = (in_order ? late : early).instruction(kernel);
      first.line = second.line = line;
      return first.paired = true;
    }
  }
  return false;
}

}  // namespace

void pair_instructions(Kernel& kernel) {
  Code& code = kernel.code;
  for (size_t i = 0; i < code.size(); ++i)
    if (std::exchange(code[i].paired, false) && i + 1 < code.size() &&
        make_pair(kernel, code[i], code[i + 1], Halves(code[i]), Halves(code[i + 1]), true))
      code[++i].paired = false;

  for (size_t i = 0; i < code.size(); ++i) {
    if (code[i].paired) {
      ++i;
      continue;
    }
    const Halves own(code[i]);
    for (size_t j = i + 1; own && j < std::min(code.size(), i + 2 + kPairingReach); ++j) {
      const bool arithmetic =
          code[j].on(Unit::Vector) || code[j].on(Unit::Transcendental) || code[j].on(Unit::Scalar);
      if (!arithmetic || (code[j].named_writes() & mc::kExec) != 0) break;
      if (code[j].paired) {
        ++j;
        continue;
      }
      const Halves other(code[j]);
      if (!other || !make_pair(kernel, code[i], code[j], own, other, false)) continue;
      const auto between = std::span(code).subspan(i + 1, j - i - 1);
      const auto before = std::span(code).first(i).last(std::min(i, kResultDelay));
      // A half that had to wait for its source would hold up the other.
      if (!std::ranges::all_of(between, [&](const auto& x) { return may_pass(code[j], x); }) ||
          std::ranges::any_of(before,
                              [&](const auto& x) { return j > i + 1 && reads_result(code[j], x); }))
        continue;
      std::rotate(between.data(), &code[j], &code[j] + 1);
      make_pair(kernel, code[i], code[i + 1], own, other, true);
      ++i;
      break;
    }
  }
}

void close_pairs(Kernel& kernel) {
  Code& code = kernel.code;
  for (size_t i = 0; i + 1 < code.size(); ++i)
    if (code[i].paired && !code[i + 1].on(Unit::Vector)) std::swap(code[i], code[i + 1]);
}

}  // namespace rocke::machine
