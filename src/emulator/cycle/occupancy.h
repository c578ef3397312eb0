// How many workgroups of a kernel one compute unit holds at once.
#pragma once

#include <cstdint>
#include <string_view>

#include "emulator/arch.h"
#include "runtime/code_object.h"

namespace rocke::emu {

struct Occupancy {
  int workgroups = 0;  // 0 if not even one fits
  int waves_per_workgroup = 0;
  std::string_view limit;  // "wave slots", "VGPRs", "SGPRs" or "LDS"
};

// `lds_bytes` is static and dynamic LDS together.
Occupancy find_occupancy(const Arch& arch, const KernelMetadata& kernel, uint32_t threads,
                         uint64_t lds_bytes);

}  // namespace rocke::emu
