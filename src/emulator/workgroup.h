// One workgroup: its waves, its LDS and its barrier. The object is reused from one to the next.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "emulator/dispatch.h"
#include "emulator/finding.h"
#include "emulator/sanitizer/global_races.h"
#include "emulator/sanitizer/races.h"
#include "emulator/wave.h"

namespace rocke::emu {

// SplitMix64: the standard library's distributions differ between hosts.
struct Random {
  uint64_t state = 0;

  uint64_t below(uint64_t limit) {
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (z ^ z >> 31) % limit;
  }
};

class Workgroup {
 public:
  struct Slice {
    uint64_t instructions = 0;
    bool ended = false;
    bool polling = false;  // a wave keeps reading the same global memory
  };

  // With no shadow, races in global memory are not looked for.
  Workgroup(const Dispatch& dispatch, GlobalShadow* shadow);
  // An upper estimate of the host memory that one takes.
  static uint64_t state_bytes(const Dispatch& dispatch);

  // Becomes workgroup `number` of the grid, x fastest.
  void start(uint64_t number);
  // Executes up to `limit` instructions. A finding is a KernelFault.
  Slice run(uint64_t limit);
  // Runs up to `limit` instructions, and stops before any write to global memory, so it can be run
  // again. Gives how many it took, or zero if it ended with no such write.
  uint64_t run_to_first_write(uint64_t limit);
  // Throws a KernelFault at the instruction that ran last.
  [[noreturn]] void fail_here(FaultKind kind, const std::string& what) const;

  // Returns whether the wave is the first to arrive.
  bool signal_barrier(Wave& wave);
  void wait_at_barrier(Wave& wave);
  void end_wave(Wave& wave);

  const Dispatch& dispatch;
  const bool sanitize;
  ShadowedMemory lds;
  RaceDetector races;
  std::optional<GlobalRaceDetector> global_races;

 private:
  Wave* pick_wave();
  uint64_t run_wave(Wave& wave, uint64_t limit);
  void step(Wave& wave);
  void complete_barrier_if_ready();
  void pass_barrier(Wave& wave);
  KernelFault fault(const Wave& wave, const Finding& finding) const;

  std::vector<Wave> waves_;
  Dim3 id_;
  size_t current_ = 0;
  uint32_t barriers_completed_ = 0;
  Random random_;
  std::optional<KernelFault> postponed_;
  uint64_t instructions_postponed_ = 0;
};

// Gives a wave the registers that the kernel's descriptor asks for; all others are undefined.
void initialize_wave(Wave& wave, const Dispatch& dispatch, Dim3 workgroup);

}  // namespace rocke::emu
