// A record of what a few workgroups of a launch executed, for the cycle model.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "emulator/program.h"
#include "support/launch.h"

namespace rocke::emu {

struct TraceStep {
  uint32_t op = 0;  // in Program::ops
  // Its part of WaveTrace::lds_addresses: the byte address of each active lane, lowest lane first.
  // An instruction with two addresses a lane lists all first addresses, then all second ones.
  uint32_t first_address = 0, address_count = 0;
  uint64_t exec = 0;  // before the instruction
};

struct WaveTrace {
  std::vector<TraceStep> steps;
  std::vector<uint32_t> lds_addresses;
  bool truncated = false;  // it ran on past TraceOptions::max_steps
};

struct WorkgroupTrace {
  std::vector<WaveTrace> waves;
};

struct LaunchTrace {
  KernelMetadata kernel;
  std::shared_ptr<const Program> program;
  Dim3 grid, block;
  uint32_t lds_bytes = 0;                  // static and dynamic
  std::vector<WorkgroupTrace> workgroups;  // from the representative on, x fastest
  uint64_t copies = 0;                     // of it that would do the work of the grid
};

struct TraceOptions {
  uint32_t workgroups = 1;
  bool only_those = false;        // runs no other workgroup, so the launch's results are partial
  uint32_t max_steps = 1U << 20;  // recorded for one wave
};

// While it is its thread's innermost, it gets a trace of each launch from there on an emulator.
struct Recording {
  explicit Recording(TraceOptions options) : options(options) {}
  ~Recording() { innermost = outer; }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  static inline thread_local Recording* innermost = nullptr;
  Recording* const outer = std::exchange(innermost, this);
  const TraceOptions options;
  std::vector<LaunchTrace> launches;
};

}  // namespace rocke::emu
