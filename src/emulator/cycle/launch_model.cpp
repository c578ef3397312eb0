#include "emulator/cycle/launch_model.h"

#include <algorithm>

namespace rocke::emu {

LaunchModel model_launch(const LaunchTrace& trace) {
  const Arch& arch = trace.program->arch;
  const CycleConstants& constants = *arch.cycles;
  const Dim3 block = trace.block;
  const uint64_t units = arch.compute_units / constants.capacity.compute_units;
  const uint64_t share = (trace.copies + units - 1) / units;

  LaunchModel model;
  model.occupancy =
      find_occupancy(arch, trace.kernel, block.x * block.y * block.z, trace.lds_bytes);
  model.resident = static_cast<int>(
      std::max<uint64_t>(std::min<uint64_t>(model.occupancy.workgroups, share), 1));
  model.schedule = schedule_workgroups(trace, model.resident);
  const auto truncated = [](const WorkgroupTrace& group) {
    return std::ranges::any_of(group.waves, &WaveTrace::truncated);
  };
  if (model.occupancy.workgroups == 0 || std::ranges::any_of(trace.workgroups, truncated))
    return model;

  const uint64_t rounds = share / model.resident;
  const auto rest = static_cast<int>(share % model.resident);
  const Cycle last_round = rest > 0 ? schedule_workgroups(trace, rest).cycles : 0;
  model.cycles = static_cast<double>(rounds) * static_cast<double>(model.schedule.cycles) +
                 static_cast<double>(last_round);
  model.seconds = *model.cycles / (constants.gigahertz * 1e9);
  return model;
}

}  // namespace rocke::emu
