// The hazards that AMD's own kernels have, and that are therefore only warnings by default.
#pragma once

#include <span>
#include <string_view>

#include "emulator/sanitizer/hazards.h"

namespace rocke::emu {

// Each of the first instructions was seen with each of the second.
struct ShippedHazard {
  std::string_view arch;
  HazardRule rule;
  int wait_states;                 // the fewest that were seen
  std::string_view first, second;  // mnemonics, with spaces between them
};

std::span<const ShippedHazard> shipped_hazards();

// `second` is the hazard's later instruction.
bool is_shipped(const Hazard& hazard, const Op& second, const Arch& arch);

}  // namespace rocke::emu
