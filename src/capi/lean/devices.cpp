// rocke::runtime has no LLVM, and so no compiler and no emulator.
#include "ops/devices.h"

#include "capi/runtime/handles.h"
#include "runtime/drivers.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke::capi {

std::shared_ptr<Device> device_named(std::string_view name) {
  const std::string chosen =
      name.empty() ? environment("ROCKE_DEVICE").value_or("") : std::string(name);
  if (std::shared_ptr<Device> gpu = chosen.empty() ? first_gpu("") : open_gpu_named(chosen))
    return gpu;
  if (chosen.empty())
    fail<DeviceError>("this machine has no GPU. HIP: {} CUDA: {}", hip_status().problem,
                      cuda_status().problem);
  fail(
      R"(rocke::runtime has no device {}. It has GPUs, named like "hip:0" or "cuda:0"; the emulator is in rocke::rocke.)",
      in_quotes(chosen));
}

std::optional<Upgrader> upgrader_of(const rocke_bundle&) { return std::nullopt; }

}  // namespace rocke::capi
