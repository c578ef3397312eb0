// Makes room in a register file, for the allocator.
#pragma once

#include "machine/flow.h"

namespace rocke::machine {

// How many cells of `file` are live at each time.
std::vector<int> pressure_of(const Kernel& kernel, const Cells& cells,
                             const std::vector<Range>& ranges, File file);

// Keeps virtual registers elsewhere between their uses, the cheapest first, until at most `limit`
// cells of `file` are live at once. SGPRs go to the lanes of a VGPR, VGPRs to spare AGPRs and then
// to scratch memory, and a constant is just made again. False if nothing more can move.
bool spill_registers(Kernel& kernel, const Liveness& liveness, const std::vector<Range>& ranges,
                     File file, int limit);

}  // namespace rocke::machine
