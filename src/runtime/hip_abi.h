// The parts of HIP's binary interface that rocke uses, so that building needs no ROCm. The tests
// compare each with hip_runtime_api.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace rocke::hip {

inline constexpr int kErrorNoBinaryForGpu = 209;

// The keys of hipModuleLaunchKernel's `extra` list.
inline constexpr uintptr_t kLaunchBuffer = 1, kLaunchBufferSize = 2, kLaunchEnd = 3;

// hipDeviceProp_tR0600, the same in HIP 6 and 7.
struct alignas(8) DeviceProperties {
  std::array<char, 256> name;
  std::array<std::byte, 132> unused_before_units;
  int multiprocessors;
  std::array<std::byte, 768> unused_before_arch;
  std::array<char, 256> arch;
  std::array<std::byte, 56> unused_after_arch;
};

}  // namespace rocke::hip
