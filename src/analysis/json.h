// What the reports share.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "emulator/cycle/constants.h"
#include "emulator/cycle/occupancy.h"

namespace rocke::analysis {

using Json = nlohmann::json;

// A name from a code object may hold any bytes.
inline std::string to_text(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

inline Json to_json(const emu::Occupancy& occupancy) {
  const double waves = occupancy.workgroups * occupancy.waves_per_workgroup;
  return {{"workgroups", occupancy.workgroups},
          {"waves_per_simd", waves / emu::kSimds},
          {"limit", occupancy.limit}};
}

}  // namespace rocke::analysis
