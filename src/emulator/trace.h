// What the time model learns of a launch.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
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
  Path path;                // of its longest wave
  double instructions = 0;  // of all its waves
  bool typical = true;      // false if it was picked for being likely to differ from the others
};

// A workgroup that is so many times as long as one of the samples.
struct Likeness {
  uint32_t sample = 0;
  float times = 1;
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
  std::vector<Likeness> workgroups_like;  // for each, or empty if each is like its nearest sample
  std::vector<double> executed;           // how often each op is, over the launch
  Traffic traffic;
  bool complete = true;            // false if a wave ran on past what the model follows
  double unseen = 1;               // how many times as long as all that the launch is
  bool unfinished_inputs = false;  // a path depends on the results of a launch that was not run

  // Of the longest of the samples.
  std::vector<WaveTrace> waves;
  std::vector<Path> paths;

  double instructions() const { return unseen * std::reduce(executed.begin(), executed.end()); }
};

// Arrays that hold no result yet, by their Dispatch::array_start. Each says if it awaits products.
using UnwrittenArrays = std::map<uint64_t, bool>;

}  // namespace rocke::emu
