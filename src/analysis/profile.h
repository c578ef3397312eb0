// The time model's account of the launches that some work makes on the emulator.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "emulator/timing/launch_model.h"

namespace rocke::analysis {

struct Profile {
  emu::LaunchTrace trace;
  emu::Workload workload;
  emu::Prediction prediction;
  emu::UnitSchedule schedule;  // of a full compute unit, at the predicted latency
};

// One for each launch from this thread. With `partial`, launches are modelled and not run, so their
// outputs are unfinished.
std::vector<Profile> profile_launches(const std::function<void()>& work, bool partial);

// JSON, with the fields of rocke.profiling.Profile.
std::string to_report(const Profile& profile);

// The field `loop` of that, had memory this latency in cycles.
std::string to_loop_report(const Profile& profile, int latency);

// A timeline in the Trace Event JSON format that Perfetto opens. Each SIMD of each launch is a
// process, with a track for its matrix unit and one for each wave. A cycle is shown as a
// microsecond. A long launch is cut short, and a mark says where.
std::string to_timeline(std::span<const Profile* const> profiles);

}  // namespace rocke::analysis
