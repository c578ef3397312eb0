#include "ops/devices.h"

#include <map>
#include <mutex>

#include "emulator/emulator.h"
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
  canonical_arch(spelling);  // for its error, which suggests a spelling
  const std::string name = emulator_name(spelling);
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device>& device = opened[name];
  if (!device) device = open_emulator(name);
  return device;
}

DefaultDevice search_for_gpu() {
  if (auto gpu =
          first_gpu(format(" To use the emulator, set ROCKE_DEVICE=emu:{}.", kDefaultEmulated)))
    return {gpu};
  return {shared_emulator(kDefaultEmulated), true};
}

}  // namespace

std::shared_ptr<Device> open_device(std::string_view name) {
  const std::string text = normalized(name);
  const size_t colon = text.find(':');
  const bool bare = colon == std::string::npos;
  const std::string kind = text.substr(0, colon), rest = bare ? "" : text.substr(colon + 1);
  if (kind == "emu") return shared_emulator(bare ? kDefaultEmulated : rest);
  if (auto gpu = open_gpu_named(name)) return gpu;
  fail(R"(unknown device {}. A device is named like "hip:0", "cuda:0" or "emu:gfx942".)",
       in_quotes(name));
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
