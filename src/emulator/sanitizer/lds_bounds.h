// Keeps each LDS access inside the array that it means, where the code object says which.
#pragma once

#include "emulator/program.h"
#include "emulator/wave.h"
#include "toolchain/lds_map.h"

namespace rocke::emu {

// Sets Op::arrays and Op::widened. A map that does not fit the program is ignored.
void apply_lds_map(Program& program, LdsMap map);

// The first offset at which an access of `bytes` leaves the `size` bytes from `start`.
inline uint32_t lds_limit(const Op& op, uint32_t start, size_t size, uint32_t bytes) {
  if (op.widened) size = ShadowedMemory::padded(start + size) - start;
  return static_cast<uint32_t>(size >= bytes ? size - bytes + 1 : 0);
}

// For an access outside `array`, or outside LDS if that is null: a finding, unless it is in dynamic
// LDS. That has no pointer of its own, so a kernel reaches it by running past an array.
void require_dynamic_lds(const Wave& wave, const LdsArray* array, uint32_t address, uint32_t bytes,
                         int lane);

}  // namespace rocke::emu
