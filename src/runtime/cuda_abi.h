// The parts of the CUDA driver's binary interface that rocke uses, so that building needs no
// toolkit. The tests compare each with cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "support/launch.h"

namespace rocke::cuda {

inline constexpr int kErrorInvalidPtx = 218, kErrorUnsupportedPtxVersion = 222;

inline constexpr int kDeviceMultiprocessors = 16;
inline constexpr int kDeviceCapabilityMajor = 75, kDeviceCapabilityMinor = 76;
inline constexpr int kDeviceSharedBytesOptIn = 97;

inline constexpr int kFunctionMaxThreads = 0;
inline constexpr int kFunctionStaticSharedBytes = 1;
inline constexpr int kFunctionLocalBytes = 3;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8;

inline constexpr int kJitErrorLog = 5, kJitErrorLogBytes = 6;

inline constexpr int kLaunchClusterDimension = 4, kLaunchStartsEarly = 6;

inline constexpr int kMapUint8 = 0, kMapUint16 = 1, kMapUint32 = 2, kMapUint64 = 4;
inline constexpr int kMapSwizzleNone = 0, kMapSwizzle32 = 1, kMapSwizzle64 = 2, kMapSwizzle128 = 3;
inline constexpr int kMapInterleaveNone = 0;
inline constexpr int kMapPromote128 = 2;
inline constexpr int kMapFillZero = 0;

// CUlaunchAttribute. A cluster's size takes all of `value`, and a flag its first word.
struct LaunchAttribute {
  int id = 0;
  alignas(8) Dim3 value;
  std::array<std::byte, 52> unused{};
};

// CUlaunchConfig.
struct LaunchConfig {
  Dim3 grid;
  Dim3 block;
  unsigned shared_bytes = 0;
  void* stream = nullptr;
  const LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

// CUtensorMap. The driver needs 64-byte alignment, and CUDA 13 declares 128.
struct alignas(128) EncodedTensorMap {
  std::array<std::byte, 128> opaque;
};

}  // namespace rocke::cuda
