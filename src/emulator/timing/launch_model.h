// From a trace to a time, in three steps. The compute unit's model gives the length of each
// workgroup at several latencies of memory. Dealing them out gives a Workload. The card's constants
// then settle the latency and the clock, and so the time.
#pragma once

#include "emulator/cycle/compute_unit.h"
#include "emulator/timing/prediction.h"
#include "emulator/trace.h"

namespace rocke::emu {

Workload find_workload(const LaunchTrace& trace);

}  // namespace rocke::emu
