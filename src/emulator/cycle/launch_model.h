// From one compute unit to a whole launch.
#pragma once

#include <optional>

#include "emulator/cycle/compute_unit.h"
#include "emulator/cycle/occupancy.h"

namespace rocke::emu {

// What the model needs recorded.
constexpr TraceOptions kTraceForModel{.workgroups = 1, .max_steps = 1U << 17};

struct LaunchModel {
  Occupancy occupancy;
  int resident = 0;       // workgroups side by side: fewer than would fit if the grid is small
  UnitSchedule schedule;  // of those
  // Of the compute unit that gets the most workgroups. Unknown if a wave outran its trace.
  std::optional<double> cycles, seconds;
};

LaunchModel model_launch(const LaunchTrace& trace);

}  // namespace rocke::emu
