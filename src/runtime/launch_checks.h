// What every device checks before a launch, since drivers miss some of it and explain none of it.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/code_object.h"
#include "support/launch.h"

namespace rocke {

struct LaunchLimits {
  uint32_t block_size = 0;        // threads that this kernel allows a workgroup
  uint32_t static_lds_bytes = 0;  // that the kernel declares
  uint32_t lds_bytes = 0;         // that the device gives a workgroup
  Dim3 grid;                      // workgroups on each axis
  uint32_t cluster_size = 1;
};

LaunchLimits launch_limits(const CodeObject& object, const KernelMetadata& kernel);

// Checks the grid, block, cluster and LDS of `plan`. Failure is a ValueError.
void check_geometry(std::string_view kernel, const LaunchPlan& plan, const LaunchLimits& limits);

// Failure of these two is a TypeError. `parameter` is its name, and may be empty.
void check_argument_count(std::string_view kernel, size_t given, size_t taken);
void check_argument_size(std::string_view kernel, size_t index, std::string_view parameter,
                         const Argument& argument, size_t taken_bytes);

inline constexpr size_t kTensorMapBytes = 128;

}  // namespace rocke
