// The hazards that AMD's own kernels have, and that are therefore only warnings by default.
#pragma once

#include <cstdint>
#include <optional>

#include "emulator/sanitizer/hazards.h"

namespace rocke::emu {

constexpr uint32_t kMostShippedHazards = 56;

// The row of the table that covers `hazard`, whose later instruction is `second`.
std::optional<uint32_t> find_shipped(const Hazard& hazard, const Op& second, const Arch& arch);

}  // namespace rocke::emu
