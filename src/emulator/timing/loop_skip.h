// Takes a wave past many iterations of a counted loop at once.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/timing/slice.h"
#include "emulator/wave.h"

namespace rocke::emu {

// Ops that follow each other, up to one that ends a run, and where the wave went then.
struct Run {
  uint32_t first, last, next;
  bool operator==(const Run&) const = default;
};

struct SkippedIterations {
  int64_t count = 0;
  std::vector<Run> runs;  // of each
  uint64_t executed = 0;  // ops, to find that out
};

// `wave` has just taken `branch` backwards, and goes past the iterations that are like the next.
// Two are alike if the slice touches no memory in them, takes the same way, has the sides of each
// comparison in the same order, and gives values that grow by a constant.
SkippedIterations skip_iterations(Wave& wave, const Op& branch, const Program& program,
                                  const ProgramSlice& slice);

}  // namespace rocke::emu
