// What the time model learns of a launch before it runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "emulator/cycle/occupancy.h"
#include "emulator/program.h"
#include "emulator/timing/cards.h"
#include "emulator/timing/path.h"
#include "emulator/timing/workload.h"
#include "support/launch.h"

namespace rocke::emu {

struct BankUse {
  uint16_t cycles = 0;
  uint16_t conflicts = 0;  // the cycles beyond one a phase
};

struct TraceStep {
  uint32_t op = 0;  // in Program::ops
  BankUse banks;
  uint16_t l2_bytes = 0;  // that it moves between the nearest cache and L2
  uint8_t active_lanes = 0;
  bool jumps = false;
};

// A wave's steps in order. A long loop is there with its first iterations only.
using WaveTrace = std::vector<TraceStep>;

struct SampledWorkgroup {
  uint64_t number = 0;
  Path path;  // of its longest wave
};

struct LaunchTrace {
  KernelMetadata kernel;
  std::shared_ptr<const Program> program;
  Gpu gpu;
  Dim3 grid, block;
  uint64_t workgroups = 0;
  uint32_t lds_bytes = 0;  // static and dynamic
  Occupancy occupancy;
  int resident = 0;  // workgroups side by side: fewer than would fit if the grid is small

  std::vector<SampledWorkgroup> samples;  // all of a grid that is small enough
  std::vector<double> executed;           // how often each op is, over the launch
  Traffic traffic;
  bool complete = true;            // false if a wave ran on past what the model follows
  double unseen = 1;               // how many times as long as that the launch is
  bool unfinished_inputs = false;  // a path depends on the results of a launch that was not run

  // Of the longest of the samples.
  std::vector<WaveTrace> waves;
  std::vector<Path> paths;

  // The launch has been run, and took this many.
  void make_up_for_unseen(uint64_t instructions) {
    if (std::exchange(complete, true)) return;
    const double seen = std::reduce(executed.begin(), executed.end());
    unseen = std::max(static_cast<double>(instructions) / seen, 1.0);
  }
};

// Arrays, each by its Dispatch::array_start.
using ArraySet = std::set<uint64_t>;

// While it is its thread's innermost, it gets a trace of each launch from there on an emulator.
struct Recording {
  // With `partial`, launches are not run, apart from small ones with no matrix instruction.
  explicit Recording(bool partial) : partial(partial) {}
  ~Recording() { innermost = outer; }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  static inline thread_local Recording* innermost = nullptr;
  Recording* const outer = std::exchange(innermost, this);
  const bool partial;
  std::vector<LaunchTrace> launches;
  // What the launches that were not run would have stored to. Nested recordings share it.
  const std::shared_ptr<ArraySet> unwritten =
      outer ? outer->unwritten : std::make_shared<ArraySet>();
};

}  // namespace rocke::emu
