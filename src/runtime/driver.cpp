#include "runtime/driver.h"

#include <map>
#include <mutex>
#include <utility>

#include "support/error.h"

namespace rocke {
namespace {

SharedLibrary open_library(const Vendor& vendor) {
  std::string why_not;
  // Two copies of a driver in one process do not know each other's memory or streams.
  if (const auto loaded = SharedLibrary::find_loaded(vendor.library))
    if (const auto library = SharedLibrary::open(*loaded, why_not)) return *library;

  if (const auto chosen = environment(vendor.override_variable)) {
    if (const auto library = SharedLibrary::open(*chosen, why_not)) return *library;
    fail<DeviceError>("{} names a library that does not load: {}.", vendor.override_variable,
                      why_not);
  }
  std::string detail;
  for (const std::string& candidate : vendor.candidates) {
    if (const auto library = SharedLibrary::open(candidate, why_not)) return *library;
    // A library that exists but lacks a dependency is worth more than a list of absent ones.
    if (detail.empty() && !why_not.starts_with(candidate + ": cannot open"))
      detail = format(" ({})", why_not);
  }
  fail<DeviceError>("{} was not found{}. {}, or set {} to its path.", vendor.library, detail,
                    vendor.install_advice, vendor.override_variable);
}

Symptoms observe(const Vendor& vendor, std::string failure) {
  Symptoms symptoms{path_exists(vendor.node), may_read_and_write(vendor.node), std::nullopt,
                    std::move(failure)};
  for (const char* variable : vendor.hiding_variables)
    if (environment_has(variable)) symptoms.hidden_by = variable;
  return symptoms;
}

}  // namespace

Driver::Driver(Vendor vendor) : vendor(std::move(vendor)), library(open_library(this->vendor)) {}

Driver::Symbol Driver::required(const char* name) const {
  if (void* address = library.symbol(name)) return {address};
  fail<DeviceError>("{} has no {}. rocke needs {} or later.", library.path(), name, vendor.oldest);
}

void Driver::check(int result, std::string_view subject, std::string_view action) const {
  if (result != kDriverSuccess)
    fail<DeviceError>("{}: cannot {}: {}.", subject, action, error_text(result));
}

void diagnose(DriverStatus& status, const Vendor& vendor, const Symptoms& symptoms) {
  const bool hidden = symptoms.hidden_by && !status.library.empty();
  status.broken = symptoms.node_exists && !(hidden && symptoms.node_accessible);
  status.problem = symptoms.failure;
  if (!symptoms.node_exists)
    status.problem += format(" This machine has no {}, so it shows no such GPU.", vendor.node);
  else if (!symptoms.node_accessible)
    status.problem = format("You may not open {}. {}.", vendor.node, vendor.permission_advice);
  else if (hidden)
    status.problem += format(" {} is set, and may hide the GPUs.", *symptoms.hidden_by);
}

DriverStatus probe(const Vendor& vendor, const Driver& (*load)()) {
  DriverStatus status{.name = std::string(vendor.name)};
  std::string failure = format("{} finds no GPU.", vendor.title);
  try {
    const Driver& driver = load();
    status.library = driver.library.path();
    status.version = driver.version();
    int result = driver.init(0);
    if (result == kDriverSuccess) result = driver.device_count(&status.devices);
    if (result != kDriverSuccess) {
      status.devices = 0;
      failure = format("{} finds no GPU: {}.", vendor.title, driver.error_text(result));
    }
  } catch (const DeviceError& error) {
    failure = error.what();
  }
  if (status.devices == 0) diagnose(status, vendor, observe(vendor, failure));
  return status;
}

std::shared_ptr<Device> open_gpu(DeviceKind kind, int index, DriverStatus (*status)(),
                                 std::shared_ptr<Device> (*make)(int index)) {
  static std::mutex mutex;
  // Never destroyed: modules in other static objects may refer to a device until the very end.
  static auto& opened = *new std::map<std::pair<DeviceKind, int>, std::shared_ptr<Device>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device>& device = opened[{kind, index}];
  if (device) return device;

  const DriverStatus found = status();
  if (found.devices == 0)
    fail<DeviceError>("cannot open {}:{}. {} The device \"emu:gfx950\" needs no GPU.", found.name,
                      index, found.problem);
  if (index < 0 || index >= found.devices)
    fail<DeviceError>("there is no {0}:{1}. The last such device is {0}:{2}.", found.name, index,
                      found.devices - 1);
  device = make(index);
  watch_for_exit();
  return device;
}

}  // namespace rocke
