#include "emulator/cycle/occupancy.h"

#include <algorithm>

#include "emulator/cycle/constants.h"
#include "emulator/program.h"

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

}  // namespace rocke::emu
