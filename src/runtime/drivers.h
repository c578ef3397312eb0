// The GPUs that HIP and the CUDA driver offer. Both libraries are opened on first use.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.h"

namespace rocke {

// The same index gives the same object. A missing library or GPU is a DeviceError.
std::shared_ptr<Device> open_hip_device(int index);
std::shared_ptr<Device> open_cuda_device(int index);

struct DriverStatus {
  std::string name;     // "hip" or "cuda"
  std::string library;  // its path; empty if it did not load
  std::string version;
  int devices = 0;
  std::string problem;  // why there are no devices, and the way out
  bool broken = false;  // the machine has such a GPU, but it cannot be used
};

DriverStatus hip_status();
DriverStatus cuda_status();

// Adds a folder to look in for libamdhip64, before the loader's own path.
void add_hip_folder(const std::string& folder);

}  // namespace rocke
