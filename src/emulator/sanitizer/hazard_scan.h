// Finds the hazards of a code object without running it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "emulator/sanitizer/hazards.h"

namespace rocke::emu {

struct ScannedHazard {
  std::string_view arch;
  HazardRule rule;
  int wait_states;
  std::string first, second;  // mnemonics
};

// Follows both sides of every direct branch, whether or not a run could take them.
std::vector<ScannedHazard> scan_hazards(std::span<const uint8_t> binary);

}  // namespace rocke::emu
