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

// What must be kept apart.
enum class HazardRule : uint8_t {
  M0,                  // the scalar ALU writes it, and a direct-to-LDS load reads it
  ScalarResult,        // the vector ALU writes a scalar register, and reads it
  ScalarAddress,       // or a memory instruction reads it
  LaneSelect,          // or it is the number of a lane
  Exec,                // or it is EXEC
  VectorResult,        // the vector ALU writes a vector register, and it is read
  Shuffled,            // by DPP or a lane swap, from other lanes
  DppOperand,          // by DPP, in its own lane
  MatrixOperand,       // by a matrix instruction
  MatrixResult,        // a matrix instruction's result is read
  Accumulator,         // as the accumulator of another
  OverwrittenResult,   // or it is overwritten
  OverwrittenOperand,  // what an instruction reads after it has issued is overwritten
  // RDNA has these alone.
  Transcendental,
  WmmaResult,
  UnfilledSgprs,  // there is no earlier instruction, and the counts are of registers
};

// As it is spelled above.
std::string_view name(HazardRule rule);

struct Hazard {
  HazardRule rule;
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
  void require(const Event& event, int wait_states, HazardRule rule);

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
