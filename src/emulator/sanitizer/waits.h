// Finds the use of a load's result before the wait that guarantees it.
//
// The emulator moves data when an instruction issues. This class assumes the opposite: an
// instruction is in flight until a wait proves it complete.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>

#include "emulator/arch.h"
#include "emulator/op.h"

namespace rocke::emu {

class WaitCounters {
 public:
  void reset(const Arch& arch);
  void issue(Queue queue, const Op& op, uint64_t exec);
  void wait(const std::array<uint8_t, kQueueCount>& allowed);
  // Reports it if the wave's instruction reads or writes a register that a load in flight will
  // write.
  void check(const Wave& wave) const;

  // Instructions are numbered from 1 in each queue.
  uint32_t issued(Queue queue) const { return completed(queue) + in_flight(queue); }
  uint32_t completed(Queue queue) const { return completed_[static_cast<size_t>(queue)]; }

 private:
  struct Entry {
    const Op* op;
    uint64_t lanes;
  };

  uint32_t in_flight(Queue queue) const {
    return static_cast<uint32_t>(queues_[static_cast<size_t>(queue)].size());
  }
  void retire(size_t queue, size_t allowed);
  bool is_loading(RegisterRange range) const;
  void examine(const Wave& wave, RegisterRange range, bool write) const;

  const Arch* arch_ = nullptr;
  std::array<std::deque<Entry>, kQueueCount> queues_;
  std::array<uint32_t, kQueueCount> completed_{};
  std::array<uint16_t, kRegisterCount> loads_{};  // in flight, for each register
};

// The wait that leaves `allowed` instructions of a queue in flight: "s_waitcnt vmcnt(2)".
std::string spell_wait(const Arch& arch, Queue queue, size_t allowed);

}  // namespace rocke::emu
