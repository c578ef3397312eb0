// One workgroup: its waves, its LDS and its barrier. The object is reused from one to the next.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "emulator/dispatch.h"
#include "emulator/finding.h"
#include "emulator/sanitizer/global_races.h"
#include "emulator/sanitizer/races.h"
#include "emulator/warning_log.h"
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
    bool polling = false;    // a wave keeps reading the same global memory
    bool cut_short = false;  // it ended at a warning
  };

  // With no shadow, races in global memory are not looked for. With no log, every finding that a
  // wave can get past is ignored: a load out of bounds gives zeros, and such a store is dropped.
  Workgroup(const Dispatch& dispatch, GlobalShadow* shadow, WarningLog* log = nullptr);
  // An upper estimate of the host memory that one takes.
  static uint64_t state_bytes(const Dispatch& dispatch);

  // Becomes workgroup `number` of the grid, x fastest.
  void start(uint64_t number);
  // Executes up to `limit` instructions. A finding that is no warning is a KernelFault.
  Slice run(uint64_t limit);
  // Ends it with a deadlock at the instruction that ran last. A warning says that `whole` ends.
  void give_up(std::string what, const char* whole);

  // For a finding of `wave`'s present instruction. If this returns, the instruction must go on.
  // `make` gives the Finding, and is not called for one that is only counted.
  template <class Make>
  void report(const Wave& wave, FaultKind kind, const Make& make) {
    if (!log_ || (kind == FaultKind::OutOfBounds && is_excused(make))) return;
    if (!is_new(bit_of(kind))) return;
    if (!warns_of(kind)) throw make();
    count(log_->at(kind, wave.op->index), wave, make);
  }
  // An undefined address of the present instruction is no other finding for being out of bounds.
  void excuse_addresses(uint64_t lanes) { excused_ |= lanes; }
  uint64_t number() const { return number_; }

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
  static uint64_t bit_of(FaultKind kind) { return uint64_t{1} << static_cast<int>(kind); }
  bool warns_of(FaultKind kind) const { return (warned_ & bit_of(kind)) != 0; }
  bool is_new(uint64_t bit) { return (std::exchange(reported_, reported_ | bit) & bit) == 0; }
  template <class Make>
  bool is_excused(const Make& make) const {
    return excused_ != 0 && (excused_ >> std::max(make().lane, 0) & 1) != 0;
  }
  template <class Make>
  void count(WarningLog::Entry& entry, const Wave& wave, const Make& make) {
    if (entry.count == 0) entry = {site_of(wave), make()};
    ++entry.count;
  }
  Site site_of(const Wave& wave) const { return {number_, wave.index, wave.op}; }
  void report_hazard(const Wave& wave, const Hazard& hazard);
  // For a finding that no wave can get past.
  void cut_short(const Wave& wave, Finding finding, const char* whole = "workgroup");

  Wave* pick_wave();
  uint64_t run_wave(Wave& wave, uint64_t limit);
  void step(Wave& wave);
  void complete_barrier_if_ready();
  void pass_barrier(Wave& wave);
  KernelFault fault(const Wave& wave, const Finding& finding) const;

  std::vector<Wave> waves_;
  uint64_t number_ = 0;
  WarningLog* log_;
  uint64_t warned_ = 0;  // a bit for each kind
  // What the present instruction has reported: those bits, and from 32 on the shipped hazards.
  uint64_t reported_ = 0;
  uint64_t excused_ = 0;  // lanes
  bool cut_short_ = false;
  size_t current_ = 0;
  uint32_t barriers_completed_ = 0;
  Random random_;
  std::optional<KernelFault> postponed_;
  uint64_t instructions_postponed_ = 0;
};

// Gives a wave the registers that the kernel's descriptor asks for; all others are undefined.
// Without `fresh_scratch`, scratch that it has already keeps its contents.
void initialize_wave(Wave& wave, const Dispatch& dispatch, Dim3 workgroup,
                     bool fresh_scratch = true);

}  // namespace rocke::emu
