// Finds missing wait states: dependences that the hardware does not interlock, so that software
// must put other instructions or s_nop between the two sides.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "emulator/arch.h"
#include "emulator/op.h"

namespace rocke::emu {

struct Descriptor;

// What the later instruction of a hazard does with the earlier one's registers.
enum class Dependence : uint8_t {
  VectorResult,  // reads it
  Accumulator,   // adds to it
  ScalarResult,
  LaneSelect,  // takes a lane's number from it
  Exec,
  OverwrittenResult,
  OverwrittenOperand,
  // RDNA has these alone.
  Transcendental,
  WmmaResult,
  UnfilledSgprs,  // there is no earlier instruction, and the counts are of registers
};

// "vector result", "accumulator", ...
std::string_view name(Dependence dependence);

struct Hazard {
  Dependence dependence;
  const Op* first = nullptr;
  int passed = 0, needed = 0;  // wait states
};

// What is wrong, and the remedy.
std::string explain(const Hazard& hazard);

// Without the _e32 or _e64 that makes no difference to a hazard.
std::string_view base_mnemonic(const Op& op);

class HazardTracker {
 public:
  static constexpr uint64_t kLongestHazard = 21;

  // For a new wave.
  void reset(const Descriptor& descriptor, const Arch& arch);
  // Records `op`, and gives each way in which it comes too soon after an earlier instruction.
  std::span<const Hazard> check(const Op& op, const Arch& arch);

 private:
  struct Event {
    uint64_t clock = 0;  // after the instruction
    const Op* op = nullptr;
  };

  void check_wait_states(const Op& op, const Arch& arch);
  void check_wmma(const Op& op);
  void check_transcendentals(const Op& op);
  bool recent(const Event& event) const { return clock_ - event.clock < kLongestHazard; }
  void require(const Event& event, int wait_states, Dependence dependence);

  std::vector<Hazard> found_;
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
