// Finds the hazards of a code object without running it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace rocke::emu {

struct ScannedHazard {
  std::string arch, dependence, first, second;  // the last two are mnemonics
  int passed, needed;                           // wait states
  bool shipped;
  uint64_t first_address, second_address;
};

// Follows both sides of every direct branch, whether or not a run could take them.
std::vector<ScannedHazard> scan_hazards(std::span<const uint8_t> binary);

}  // namespace rocke::emu
