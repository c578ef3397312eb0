#include "ops/devices.h"

#include <charconv>
#include <map>
#include <mutex>

#include "emulator/emulator.h"
#include "runtime/drivers.h"
#include "support/error.h"
#include "support/system.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke {
namespace {

constexpr std::string_view kDefaultEmulated = "gfx950";

std::shared_ptr<Device> shared_emulator(std::string_view spelling) {
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<Device>> opened;
  const std::string arch = canonical_arch(spelling);
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device>& device = opened[arch];
  if (!device) device = open_emulator(arch);
  return device;
}

std::optional<int> parse_index(std::string_view text) {
  int index = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, index);
  if (error != std::errc() || stop != end || index < 0) return std::nullopt;
  return index;
}

DefaultDevice search_for_gpu() {
  std::vector<std::string> problems;
  for (const auto probe : {hip_status, cuda_status}) {
    const DriverStatus status = probe();
    if (status.broken) problems.push_back(status.problem);
    for (int index = 0; index < status.devices; ++index) {
      std::shared_ptr<Device> device = open_device(format("{}:{}", status.name, index));
      const DeviceInfo& info = device->info();
      if (find_arch(info.arch)) return {device};
      problems.push_back(format("{} ({}) is a {}; rocke has kernels for {}.", info.name,
                                info.product, info.arch, join(known_arches())));
    }
  }
  if (!problems.empty())
    fail<DeviceError>(
        "this machine has a GPU that rocke cannot use. {} To use the emulator, set "
        "ROCKE_DEVICE=emu:{}.",
        join(problems, " "), kDefaultEmulated);
  return {shared_emulator(kDefaultEmulated), true};
}

}  // namespace

std::shared_ptr<Device> open_device(std::string_view name) {
  const std::string text = normalized(name);
  const size_t colon = text.find(':');
  const bool bare = colon == std::string::npos;
  const std::string kind = text.substr(0, colon), rest = bare ? "" : text.substr(colon + 1);
  if (kind == "emu") return shared_emulator(bare ? kDefaultEmulated : rest);
  if (const std::optional<int> index = bare ? 0 : parse_index(rest)) {
    if (kind == "hip") return open_hip_device(*index);
    if (kind == "cuda") return open_cuda_device(*index);
  }
  fail(R"(unknown device {}. A device is named like "hip:0", "cuda:0" or "emu:gfx942".)",
       in_quotes(name));
}

std::string device_name(GpuId gpu) {
  return format("{}:{}", gpu.kind == DeviceKind::Hip ? "hip" : "cuda", gpu.index);
}

DefaultDevice default_device() {
  if (const auto chosen = environment("ROCKE_DEVICE")) {
    try {
      return {open_device(*chosen)};
    } catch (const ValueError& error) {
      fail("ROCKE_DEVICE: {}", error.what());
    }
  }
  static const DefaultDevice found = search_for_gpu();  // tried again after a failure
  return found;
}

}  // namespace rocke
