// What can be said of an AMD code object without running it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace rocke::analysis {

// Occupancy depends on these, and only a launch decides them.
struct InspectOptions {
  std::optional<uint32_t> block;  // threads; by default the most that each kernel allows
  uint32_t shared_bytes = 0;      // dynamic LDS
};

// JSON, with the fields of rocke.analysis.HsacoAnalysis. A damaged file is a ValueError.
std::string inspect_code_object(std::span<const uint8_t> file, const InspectOptions& options = {});

}  // namespace rocke::analysis
