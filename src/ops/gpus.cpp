// The part of devices.h that needs no emulator, which the bundle runtime shares.

#include "ops/devices.h"
#include "runtime/drivers.h"
#include "support/error.h"
#include "support/fork.h"
#include "support/parse.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke {
namespace {

// The parent may have started the driver through another library, such as PyTorch.
constexpr std::string_view kForkAdvice =
    " This process was forked: if its parent had used a GPU, start it with multiprocessing's "
    "\"spawn\" method.";

std::optional<int> parse_index(std::string_view text) {
  const auto index = parse_number<int>(text);
  return index && *index >= 0 ? index : std::nullopt;
}

std::shared_ptr<Device> open_in_this_process(std::string_view name, int index,
                                             std::shared_ptr<Device> (*open)(int index)) {
  refuse_inherited_gpu(name);
  try {
    std::shared_ptr<Device> device = open(index);
    note_open_gpu();
    return device;
  } catch (const DeviceError& error) {
    if (!is_forked_child()) throw;
    fail<DeviceError>("{}{}", error.what(), kForkAdvice);
  }
}

}  // namespace

std::shared_ptr<Device> open_gpu_named(std::string_view name) {
  const std::string text = normalized(name);
  const size_t colon = text.find(':');
  const std::string kind = text.substr(0, colon);
  if (const std::optional<int> index =
          colon == std::string::npos ? 0 : parse_index(text.substr(colon + 1))) {
    if (kind == "hip") return open_in_this_process(text, *index, open_hip_device);
    if (kind == "cuda") return open_in_this_process(text, *index, open_cuda_device);
  }
  return nullptr;
}

std::shared_ptr<Device> first_gpu(std::string_view way_out) {
  refuse_inherited_gpu("a GPU");
  std::vector<std::string> problems;
  for (const auto probe : {hip_status, cuda_status}) {
    const DriverStatus status = probe();
    if (status.broken) problems.push_back(status.problem);
    for (int index = 0; index < status.devices; ++index) {
      std::shared_ptr<Device> device = open_gpu_named(format("{}:{}", status.name, index));
      const DeviceInfo& info = device->info();
      if (find_arch(info.arch)) return device;
      problems.push_back(format("{} ({}) is a {}; rocke has kernels for {}.", info.name,
                                info.product, info.arch, join(known_arches())));
    }
  }
  if (problems.empty()) return nullptr;
  fail<DeviceError>("this machine has a GPU that rocke cannot use. {}{}{}", join(problems, " "),
                    is_forked_child() ? kForkAdvice : "", way_out);
}

std::string device_name(GpuId gpu) {
  return format("{}:{}", gpu.kind == DeviceKind::Hip ? "hip" : "cuda", gpu.index);
}

}  // namespace rocke
