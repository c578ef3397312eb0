// Looks at a launch for the time model, with a bounded effort at any size: how long its workgroups
// are, what the longest one executes, and which lines they share.
#pragma once

#include "emulator/dispatch.h"
#include "emulator/trace.h"

namespace rocke::emu {

// Completes `trace`, whose kernel, program and GPU are given. If the recording is partial, what the
// emulator cannot run is a KernelFault here, and a small launch with no matrix instruction is run
// unchecked, since it may be one that plans the work of the next.
LaunchTrace survey_launch(Dispatch dispatch, LaunchTrace trace, Recording& recording);

}  // namespace rocke::emu
