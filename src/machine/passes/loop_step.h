// The end of an iteration of a `for`, which lowering and pipelining share.
#pragma once

#include "machine/kernel.h"

namespace rocke::machine {

// Appends next = index + step, and leaves in SCC whether the loop has that iteration.
void append_loop_step(Kernel& kernel, const Instruction& loop, Operand next, Operand index);

}  // namespace rocke::machine
