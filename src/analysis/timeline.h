// A modelled compute unit as a timeline, in the Trace Event JSON format that Perfetto opens.
#pragma once

#include <span>
#include <string>

#include "analysis/profile.h"

namespace rocke::analysis {

// Each SIMD of each launch is a process, with a track for its matrix unit and one for each wave.
// A cycle is shown as a microsecond. A long launch is cut short, and a mark says where.
std::string to_timeline(std::span<const Profile* const> profiles);

}  // namespace rocke::analysis
