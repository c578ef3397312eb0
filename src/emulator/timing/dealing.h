// How a launch's workgroups fill the GPU. They go to the dies in turn, whatever their lengths, and
// within a die each takes the first place that comes free.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "emulator/timing/cards.h"

namespace rocke::emu {

struct WorkgroupLength {
  uint64_t number;
  double cycles;  // with a compute unit to itself
  bool typical;   // else it stands for no other
};

// The times at which about the same part of the GPU is busy, taken together.
struct Stretch {
  double cycles = 0;
  double work = 0;      // in cycles of workgroups that are alone
  double units = 0;     // that are busy, on average
  double resident = 0;  // on the fullest of them, on average
};

// `lengths` is a sample, by number. A workgroup that is not in it is like the nearest typical one
// of its die. Entry r - 1 of `slowdown` is how many times as long a workgroup takes with r on its
// unit.
std::vector<Stretch> deal_workgroups(const Gpu& gpu, uint64_t workgroups,
                                     std::span<const WorkgroupLength> lengths,
                                     std::span<const double> slowdown);

}  // namespace rocke::emu
