// Collects a trace of each launch, which it runs or leaves out.
#pragma once

#include <utility>

#include "emulator/dispatch.h"
#include "emulator/trace.h"

namespace rocke::emu {

// While it is its thread's innermost, it gets a trace of each launch from there on an emulator.
struct Recording {
  // With `partial`, launches are not run, apart from small ones with no matrix instruction. Those
  // are run unchecked, since they may plan the work of the next.
  explicit Recording(bool partial) : partial(partial) {}
  ~Recording() { innermost = outer; }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  static inline thread_local Recording* innermost = nullptr;
  Recording* const outer = std::exchange(innermost, this);
  const bool partial;
  std::vector<LaunchTrace> launches;
  // Nested recordings share it.
  const std::shared_ptr<UnwrittenArrays> unwritten =
      outer ? outer->unwritten : std::make_shared<UnwrittenArrays>();
};

// Completes `blank`, whose kernel, program and GPU are given, and adds it. In a partial recording,
// what the emulator cannot run is a KernelFault only if the launch is sure to reach it.
void record_launch(Dispatch dispatch, const LaunchTrace& blank, Recording& recording);

}  // namespace rocke::emu
