// Finds missing wait states: dependences that the hardware does not interlock, so that software
// must put other instructions or s_nop between the two sides.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/arch.h"
#include "emulator/op.h"

namespace rocke::emu {

struct Descriptor;

class HazardTracker {
 public:
  // For a new wave.
  void reset(const Descriptor& descriptor, const Arch& arch);
  // Throws if `op` comes too soon after an earlier instruction, and otherwise records it.
  void check(const Op& op, const Arch& arch);

 private:
  static constexpr uint64_t kLongestHazard = 21;

  struct Event {
    uint64_t clock = 0;  // after the instruction
    const Op* op = nullptr;
  };

  void check_wait_states(const Op& op, const Arch& arch);
  void check_wmma(const Op& op);
  void check_transcendentals(const Op& op);
  bool recent(const Event& event) const { return clock_ - event.clock < kLongestHazard; }
  void require(const Event& event, int wait_states, const char* what) const;

  uint64_t clock_ = kLongestHazard;  // in wait states
  std::array<Event, kRegisterCount> written_{};
  // By a matrix instruction or a wide store, which read some operands after they issue.
  std::array<Event, kRegisterCount> read_late_{};
  Event last_vector_;
  // The last two transcendental instructions since the vector ALU was drained, the latest first.
  std::array<Event, 2> transcendentals_{};
  int unfilled_sgprs_ = 0;  // of those that the GPU must be asked to fill
};

}  // namespace rocke::emu
