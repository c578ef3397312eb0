#include "emulator/sanitizer/waits.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

// A wave stalls rather than overflow a counter, so older instructions than this are complete.
size_t capacity(const Arch& arch, Queue queue) {
  if (queue == Queue::Scalar) return 1024;  // these have no order: the limit only bounds our memory
  return queue == Queue::Lds && arch.has(Trait::ShortLdsCounter) ? 15 : 63;
}

}  // namespace

std::string spell_wait(const Arch& arch, Queue queue, size_t allowed) {
  static constexpr std::array<std::string_view, kQueueCount> kSplit = {
      "s_wait_loadcnt {}", "s_wait_storecnt {}", "s_wait_dscnt {}", "s_wait_kmcnt {}"};
  static constexpr std::array<std::string_view, kQueueCount> kCombined = {
      "s_waitcnt vmcnt({})", "s_waitcnt_vscnt null, {}", "s_waitcnt lgkmcnt({})",
      "s_waitcnt lgkmcnt({})"};
  const auto& patterns = arch.has(Trait::SplitCounters) ? kSplit : kCombined;
  return format(patterns[static_cast<size_t>(queue)], queue == Queue::Scalar ? 0 : allowed);
}

void WaitCounters::reset(const Arch& arch) {
  arch_ = &arch;
  wait({0, 0, 0, 0});
  completed_ = {};
}

void WaitCounters::issue(Queue queue, const Op& op, uint64_t exec) {
  const auto index = static_cast<size_t>(queue);
  queues_[index].push_back({&op, exec});
  for (const RegisterRange& range : op.writes)
    for (int reg = range.first; reg < range.end(); ++reg) ++loads_[reg];
  retire(index, capacity(*arch_, queue));
}

void WaitCounters::retire(size_t queue, size_t allowed) {
  for (auto& entries = queues_[queue]; entries.size() > allowed; entries.pop_front()) {
    for (const RegisterRange& range : entries.front().op->writes)
      for (int reg = range.first; reg < range.end(); ++reg) --loads_[reg];
    ++completed_[queue];
  }
}

void WaitCounters::wait(const std::array<uint8_t, kQueueCount>& allowed) {
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    // Scalar loads return in any order, so only a count of zero says which are back.
    const bool ordered = static_cast<Queue>(queue) != Queue::Scalar;
    if (allowed[queue] == 0 || (ordered && allowed[queue] != kNoWait))
      retire(queue, allowed[queue]);
  }
}

void WaitCounters::check(const Wave& wave) const {
  const Op& op = *wave.op;
  for (const RegisterRange& range : op.reads)
    if (is_loading(range)) examine(wave, range, false);
  for (const RegisterRange& range : op.writes)
    if (is_loading(range)) examine(wave, range, true);
}

inline bool WaitCounters::is_loading(RegisterRange range) const {
  uint64_t loads = 0;
  int reg = range.first;
  for (uint64_t four = 0; reg + 4 <= range.end(); reg += 4, loads |= four)
    std::memcpy(&four, &loads_[reg], sizeof four);
  for (; reg < range.end(); ++reg) loads |= loads_[reg];
  return loads != 0;
}

void WaitCounters::examine(const Wave& wave, RegisterRange range, bool write) const {
  const Op& op = *wave.op;
  const uint64_t exec = wave.exec();
  const bool own_lanes = op.reach == Reach::OwnLane || (write && op.reach == Reach::AnyLane);
  for (size_t index = 0; index < kQueueCount; ++index) {
    const auto queue = static_cast<Queue>(index);
    // A later load of the same queue lands later.
    if (write && queue != Queue::Scalar && (op.queue == queue || op.flat)) continue;
    const auto& entries = queues_[index];
    for (size_t younger = 0; younger < entries.size(); ++younger) {
      const Entry& entry = entries[entries.size() - 1 - younger];
      const uint64_t lanes = entry.lanes & (own_lanes ? exec : ~0ULL);
      const bool overlaps = std::ranges::any_of(
          entry.op->writes, [&](RegisterRange loaded) { return loaded.overlaps(range); });
      if (!overlaps || (range.vector() && lanes == 0)) continue;
      return wave.group->report(wave, FaultKind::MissingWait, [&] {
        return Finding{
            FaultKind::MissingWait,
            format("{} a register that a load may not have written yet; it needs {} first",
                   write ? "overwrites" : "reads", spell_wait(*arch_, queue, younger)),
            range.vector() ? std::countr_zero(lanes) : -1, entry.op};
      });
    }
  }
}

}  // namespace rocke::emu
