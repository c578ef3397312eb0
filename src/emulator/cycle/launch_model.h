// From one compute unit to a whole launch.
#pragma once

#include <optional>

#include "emulator/cycle/compute_unit.h"

namespace rocke::emu {

// How many workgroups of a kernel one compute unit holds at once.
struct Occupancy {
  int workgroups = 0;  // 0 if not even one fits
  int waves_per_workgroup = 0;
  std::string_view limit;  // "wave slots", "VGPRs", "SGPRs" or "LDS"
};

// `lds_bytes` is static and dynamic LDS together.
Occupancy find_occupancy(const Arch& arch, const KernelMetadata& kernel, uint32_t threads,
                         uint64_t lds_bytes);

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
