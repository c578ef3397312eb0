// Looks at a launch for the time model, with a bounded effort at any size: how long its workgroups
// are, what the longest one executes, and which lines they share.
#pragma once

#include <set>

#include "emulator/dispatch.h"
#include "emulator/trace.h"

namespace rocke::emu {

struct Survey {
  LaunchTrace trace;
  // By Dispatch::array_start: what its paths depend on, and what it writes.
  std::set<uint64_t> inputs, outputs;
  bool waited = false, took_tickets = false;  // as in DryRun
  std::optional<KernelFault> fault;           // at an instruction that the emulator cannot run
};

// Whether its sampled waves execute a matrix instruction.
bool has_products(const LaunchTrace& trace);

// Completes `trace`, whose kernel, program and GPU are given. It writes no memory. After a run,
// `instructions` has each workgroup's count, which chooses the samples and scales them.
Survey survey_launch(Dispatch dispatch, LaunchTrace trace, const UnwrittenArrays& unwritten,
                     std::span<const uint64_t> instructions = {});

}  // namespace rocke::emu
