#include "emulator/cycle/launch_model.h"

#include <algorithm>

namespace rocke::emu {

Occupancy find_occupancy(const Arch& arch, const KernelMetadata& kernel, uint32_t threads,
                         uint64_t lds_bytes) {
  const CycleConstants::Capacity capacity = arch.cycles->capacity;
  const Descriptor descriptor(kernel, arch);
  const auto granules = [](uint64_t n, uint64_t granule) { return (n + granule - 1) / granule; };
  const auto waves = static_cast<int>(granules(std::max(threads, 1U), descriptor.wave_size));

  Occupancy occupancy{kSimds * capacity.waves / waves, waves, "wave slots"};
  const auto limit = [&](uint64_t workgroups, std::string_view cause) {
    if (workgroups < static_cast<uint64_t>(occupancy.workgroups))
      occupancy = {static_cast<int>(workgroups), waves, cause};
  };
  // LDS comes first, since LLVM claims as many registers as the waves that fit in it can have.
  if (lds_bytes > arch.lds_bytes) limit(0, "LDS");
  if (lds_bytes > 0)
    limit(capacity.lds_bytes / capacity.lds_granule / granules(lds_bytes, capacity.lds_granule),
          "LDS");
  const uint64_t vgprs = descriptor.vgprs * descriptor.wave_size / capacity.lanes;
  const uint64_t by_vgprs =
      capacity.vgprs / capacity.vgpr_granule / granules(vgprs, capacity.vgpr_granule);
  limit(kSimds * by_vgprs / waves, "VGPRs");
  if (capacity.shared_sgprs && kernel.sgprs > 100) limit(kSimds * 7 / waves, "SGPRs");
  return occupancy;
}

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
