// Devices, their memory, and single kernels.
#include <shared_mutex>

#include "capi/runtime/handles.h"
#include "ops/footprint.h"

using namespace rocke;
using namespace rocke::capi;

namespace {

// Every rocke_memory, by address. GPUs and the host share one address space.
struct LiveMemory {
  struct Extent {
    uint64_t size;
    bool emulated;
  };
  std::shared_mutex mutex;
  std::map<uint64_t, Extent> extents;
};

LiveMemory& live_memory() {
  // Never destroyed: a program's own static objects may free their memory later.
  static auto& live = *new LiveMemory;
  return live;
}

}  // namespace

void capi::check_fits(const Tensor& tensor, std::string_view op, std::string_view name) {
  LiveMemory& live = live_memory();
  const std::shared_lock lock(live.mutex);
  const auto after = live.extents.upper_bound(tensor.address);
  if (after == live.extents.begin()) return;
  const auto& [start, extent] = *std::prev(after);
  // The emulator leaves a gap after each allocation. On a GPU, the next byte may be another's.
  if (tensor.address - start >= extent.size + (extent.emulated ? 1 : 0)) return;
  const Footprint bytes(tensor);
  const uint64_t offset = bytes.start() - start;
  if (bytes.span() > extent.size || offset > extent.size - bytes.span())
    fail(
        "{}: {} spans {} bytes from offset {} of a rocke_memory, which has {}. Allocate more, or "
        "correct its address, shape or strides.",
        op, name, bytes.span(), static_cast<int64_t>(offset), extent.size);
}

// NOLINTBEGIN(readability-identifier-naming)
// It is in the table of live memory for as long as it lives.
struct rocke_memory {
  rocke_memory(std::shared_ptr<Device> owner, size_t size)
      : device(std::move(owner)), allocation(device->allocate(size)), size(size) {
    if (allocation.address == 0) return;
    const std::scoped_lock lock(live_memory().mutex);
    live_memory().extents[allocation.address] = {size, device->uses_host_memory()};
  }
  ~rocke_memory() {
    const DelayFork delay;
    const std::scoped_lock lock(live_memory().mutex);
    live_memory().extents.erase(allocation.address);
  }
  rocke_memory(const rocke_memory&) = delete;
  rocke_memory& operator=(const rocke_memory&) = delete;

  uint64_t address_of(size_t offset, size_t count) const {
    if (offset > size || count > size - offset)
      fail("{} bytes at offset {} do not fit in memory of {} bytes.", count, offset, size);
    return allocation.address + offset;
  }

  std::shared_ptr<Device> device;
  Allocation allocation;
  size_t size;
};

struct rocke_function {
  std::shared_ptr<Function> function;
};
// NOLINTEND(readability-identifier-naming)

rocke_status rocke_device_open(const char* name, rocke_device** device) {
  return create(device, [&] { return device_named(text_or_empty(name)); });
}

const char* rocke_device_name(const rocke_device* device) {
  return device ? device->device->info().name.c_str() : "";
}
const char* rocke_device_arch(const rocke_device* device) {
  return device ? device->device->info().arch.c_str() : "";
}

rocke_status rocke_device_synchronize(const rocke_device* device, void* stream) {
  return guarded([&] { required(device, "device").device->synchronize({stream}); });
}

void rocke_device_free(rocke_device* device) { delete device; }

rocke_status rocke_memory_allocate(const rocke_device* device, size_t size, rocke_memory** memory) {
  return create(memory, [&] { return rocke_memory(required(device, "device").device, size); });
}

void* rocke_memory_address(const rocke_memory* memory) {
  return memory ? reinterpret_cast<void*>(memory->allocation.address) : nullptr;
}

rocke_status rocke_memory_write(rocke_memory* memory, size_t offset, const void* from, size_t size,
                                void* stream) {
  return guarded([&] {
    const uint64_t to = required(memory, "memory").address_of(offset, size);
    if (size > 0)
      memory->device->copy_to_device(to, &required(static_cast<const char*>(from), "from"), size,
                                     {stream});
  });
}

rocke_status rocke_memory_read(const rocke_memory* memory, size_t offset, void* to, size_t size,
                               void* stream) {
  return guarded([&] {
    const uint64_t from = required(memory, "memory").address_of(offset, size);
    if (size > 0)
      memory->device->copy_to_host(&required(static_cast<char*>(to), "to"), from, size, {stream});
  });
}

void rocke_memory_free(rocke_memory* memory) { delete memory; }

rocke_status rocke_function_load(const rocke_device* device, const void* binary, size_t size,
                                 const char* symbol, rocke_function** function) {
  return create(function, [&] {
    return load_function(*required(device, "device").device, memory(binary, size),
                         text_or_empty(symbol));
  });
}

rocke_status rocke_function_from_bundle(const rocke_bundle* bundle, const char* key,
                                        const rocke_device* device, rocke_function** function) {
  return create(function, [&] {
    Device& owner = *required(device, "device").device;
    return load_function(
        owner, required(bundle, "bundle").bundle->code(text(key, "key"), target(owner.info().arch)),
        "");
  });
}

rocke_status rocke_function_launch(const rocke_function* function, const rocke_geometry* geometry,
                                   const rocke_argument* arguments, size_t count, void* stream) {
  return guarded([&] {
    const auto dim3 = [](const uint32_t* axes) { return Dim3{axes[0], axes[1], axes[2]}; };
    const rocke_geometry& shape = required(geometry, "geometry");
    Launch launch{{dim3(shape.grid), dim3(shape.block), dim3(shape.cluster), shape.shared_bytes},
                  {stream}};
    if (launch.plan.cluster == Dim3{0, 0, 0}) launch.plan.cluster = {};
    for (const rocke_argument& each : items(arguments, count, "arguments")) {
      const std::span<const uint8_t> value = memory(each.data, each.size);
      if (value.empty())
        launch.plan.arguments.emplace_back(Pointer{reinterpret_cast<uint64_t>(each.data)});
      else
        launch.plan.arguments.emplace_back(Scalar{{value.begin(), value.end()}});
    }
    required(function, "function").function->launch(launch);
  });
}

void rocke_function_free(rocke_function* function) { delete function; }
