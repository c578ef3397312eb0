// The GPUs that HIP and the CUDA driver offer. Both libraries are opened on first use.
#pragma once

#include <memory>

#include "runtime/device.h"

namespace rocke {

// The same index gives the same object. A missing library or GPU is a DeviceError.
std::shared_ptr<Device> open_hip_device(int index);
std::shared_ptr<Device> open_cuda_device(int index);

}  // namespace rocke
