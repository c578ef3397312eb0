#include "emulator/sanitizer/undefined.h"

#include <algorithm>
#include <span>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

// What a trial puts in the undefined bits of a register's lane. Only comparisons have the last.
enum class Trial : uint8_t { Inverted, Zero, Large, Equal };

uint32_t substitute(Trial trial, Wave& wave, int reg, int lane, uint32_t value) {
  if (trial == Trial::Equal) return wave.op->other_side(wave, reg, lane);
  // Finite in every float format, and not the same in neighbouring registers and lanes.
  if (trial == Trial::Large) return 0x7b7b7b7b - 0x01010101 * ((reg + 3 * lane) % 31);
  return trial == Trial::Inverted ? ~value : 0;
}

bool reads_undefined(const Wave& wave, const std::vector<RegisterRange>& ranges, uint64_t lanes) {
  uint64_t found = 0;
  for (const RegisterRange& range : ranges) {
    const uint64_t relevant = range.vector() ? lanes : ~0ULL;
    for (int reg = range.first; reg < range.end(); ++reg) found |= wave.undefined[reg] & relevant;
  }
  return found != 0;
}

// One register that the instruction reads or writes, during the trials.
struct Tracked {
  int reg;
  bool written;
  std::span<uint32_t> value;
  Row before, undefined, result, changed;
};

void track(Wave& wave, const std::vector<RegisterRange>& ranges, bool written,
           std::vector<Tracked>& tracked) {
  for (const RegisterRange& range : ranges) {
    for (int reg = range.first; reg < range.end(); ++reg) {
      if (!written && wave.undefined[reg] == 0) continue;
      if (std::ranges::find(tracked, reg, &Tracked::reg) != tracked.end()) continue;
      const auto value =
          range.vector() ? std::span(wave.v(reg), wave.lanes) : std::span(&wave.s[reg], 1);
      Tracked& entry = tracked.emplace_back(Tracked{reg, written, value, {}, {}, {}, {}});
      std::ranges::copy(value, entry.before.begin());
      if (range.vector()) {
        std::copy_n(wave.undefined_bits(reg), wave.lanes, entry.undefined.begin());
      } else {
        entry.undefined[0] = static_cast<uint32_t>(wave.undefined[reg]);
      }
    }
  }
}

void run_trials(Wave& wave, const Op& op) {
  thread_local std::vector<Tracked> tracked;
  tracked.clear();
  track(wave, op.writes, true, tracked);
  track(wave, op.reads, false, tracked);

  op.run(wave);
  for (Tracked& entry : tracked) std::ranges::copy(entry.value, entry.result.begin());
  for (const Trial trial : {Trial::Inverted, Trial::Zero, Trial::Large, Trial::Equal}) {
    if (trial == Trial::Equal && !op.other_side) break;
    for (Tracked& entry : tracked) {
      for (size_t i = 0; i < entry.value.size(); ++i) {
        const uint32_t before = entry.before[i], bits = entry.undefined[i];
        entry.value[i] = before;
        if (bits != 0)
          entry.value[i] ^=
              (before ^ substitute(trial, wave, entry.reg, static_cast<int>(i), before)) & bits;
      }
    }
    op.run(wave);
    for (Tracked& entry : tracked)
      for (size_t i = 0; i < entry.value.size(); ++i)
        entry.changed[i] |= entry.value[i] ^ entry.result[i];
  }

  for (const Tracked& entry : tracked) {
    std::copy_n(entry.result.begin(), entry.value.size(), entry.value.begin());
    if (!entry.written) continue;
    if (entry.reg < kFirstVector) {
      wave.undefined[entry.reg] = entry.changed[0];
    } else {
      std::ranges::copy(entry.changed, wave.undefined_bits(entry.reg));
      wave.summarize_undefined(entry.reg);
    }
  }
  const uint64_t exec = wave.undefined[isa::kExec] | wave.undefined[isa::kExec + 1] << 32;
  if (const uint64_t lanes = exec & wave.all_lanes) {
    report_undefined(wave, std::countr_zero(lanes), "a branch, through EXEC");
    // The wave now has the lanes that it has, or every later instruction would say this again.
    wave.undefined[isa::kExec] = wave.undefined[isa::kExec + 1] = 0;
  }
}

}  // namespace

void run_tracking_undefined(Wave& wave, const Op& op) {
  const uint64_t exec = wave.exec();
  const uint64_t read = op.reach == Reach::OwnLane ? exec : wave.all_lanes;
  const uint64_t written = op.reach == Reach::WholeWave ? wave.all_lanes : exec;
  if (reads_undefined(wave, op.reads, read) ||
      (op.merges && reads_undefined(wave, op.writes, written)))
    return run_trials(wave, op);

  op.run(wave);
  for (const RegisterRange& range : op.writes) {
    for (int reg = range.first; reg < range.end(); ++reg) {
      if (!range.vector()) {
        wave.undefined[reg] = 0;
      } else if (wave.undefined[reg] != 0) {
        wave.define(reg, written);
      }
    }
  }
}

void require_defined(const Wave& wave, int first, int count, uint64_t lanes, const char* use) {
  for (int reg = first; reg < first + count; ++reg) {
    const bool scalar = reg < kFirstVector;
    const uint64_t found =
        scalar ? (wave.undefined[reg] != 0 ? lanes : 0) : wave.undefined[reg] & lanes;
    if (found == 0) continue;
    report_undefined(wave, scalar ? -1 : std::countr_zero(found), use);
    if (std::string_view(use) == kAsAddress) wave.group->excuse_addresses(scalar ? ~0ULL : found);
  }
}

void report_undefined(const Wave& wave, int lane, const char* use) {
  wave.group->report(wave, FaultKind::Uninitialized, [&] {
    return Finding{
        FaultKind::Uninitialized,
        format("a value from a register, LDS or scratch that nothing wrote reaches {}", use), lane};
  });
}

}  // namespace rocke::emu
