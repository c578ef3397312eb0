// What the scheduler expects an instruction to cost one wave, in cycles. These are estimates: a
// wrong one makes code slower, never wrong.
#pragma once

#include "machine/kernel.h"

namespace rocke::machine {

struct Timing {
  int issue = 0;    // until the wave can issue again
  int busy = 0;     // until its unit takes the wave's next one, with the other SIMDs as busy
  int vector = 0;   // until the vector ALU is free
  int latency = 0;  // until its result can be used
};

Timing timing_of(const Kernel& kernel, const Instruction& instruction);

// The cycles of one issue slot.
inline int slot_cycles(const Kernel& kernel) { return kernel.rules().latencies.slot; }

// The unit that does the work, also of a copy.
Unit unit_of(const Instruction& instruction);

}  // namespace rocke::machine
