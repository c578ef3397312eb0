// Devices by name, and the one to use when the caller names none.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/tensor.h"
#include "runtime/device.h"

namespace rocke {

// "hip:0", "cuda:0" or "emu:gfx942", in any case. Without the part after the colon it is the first
// GPU or the default emulator. The same device is always the same object.
std::shared_ptr<Device> open_device(std::string_view name);

// As open_device, for GPUs alone. Null if `name` is not of that form.
std::shared_ptr<Device> open_gpu_named(std::string_view name);

// The first GPU that rocke has kernels for; null on a machine with none. If it has GPUs and none
// can be used, that is a DeviceError which says why, and ends with `way_out`.
std::shared_ptr<Device> first_gpu(std::string_view way_out);

std::string device_name(GpuId gpu);

struct DefaultDevice {
  std::shared_ptr<Device> device;
  bool for_want_of_gpu = false;  // the user did not ask for the emulator, and should be told
};

// ROCKE_DEVICE, else the first GPU that rocke has kernels for, else an emulated gfx950. If the
// machine has GPUs and none can be used, that is a DeviceError which says why.
DefaultDevice default_device();

}  // namespace rocke
