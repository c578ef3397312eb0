#include "runtime/drivers/fake_hip.h"

#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <map>

#include "emulator/emulator.h"
#include "runtime/code_object.h"
#include "runtime/driver.h"
#include "runtime/hip_abi.h"
#include "support/error.h"

using rocke::hip::DeviceProperties;
using rocke::testing::fake_hip;

static_assert(rocke::kDriverSuccess == hipSuccess);
static_assert(rocke::kCaptureStatusNone == hipStreamCaptureStatusNone);
static_assert(rocke::kCaptureModeRelaxed == hipStreamCaptureModeRelaxed);
static_assert(rocke::hip::kErrorNoBinaryForGpu == hipErrorNoBinaryForGpu);
static_assert(sizeof(DeviceProperties) == sizeof(hipDeviceProp_t));
static_assert(alignof(DeviceProperties) >= alignof(hipDeviceProp_t));
static_assert(offsetof(DeviceProperties, name) == offsetof(hipDeviceProp_t, name));
static_assert(offsetof(DeviceProperties, arch) == offsetof(hipDeviceProp_t, gcnArchName));
static_assert(offsetof(DeviceProperties, compute_units) ==
              offsetof(hipDeviceProp_t, multiProcessorCount));

rocke::testing::FakeHip& rocke::testing::fake_hip() {
  static FakeHip state;
  return state;
}

struct ihipModuleSymbol_t {
  int device;
  rocke::KernelMetadata metadata;
  std::shared_ptr<rocke::Function> function;
};
struct ihipModule_t {
  int device;
  const uint8_t* image;  // read late, as HIP may
  std::map<std::string, ihipModuleSymbol_t> kernels;
};
struct ihipEvent_t {
  hipStream_t stream;
  size_t launches;
};

namespace {

constexpr const char* kArchNames[] = {"gfx942:sramecc+:xnack-", "gfx1201", "gfx90a:xnack-",
                                      "gfx908"};

struct Gpu {
  std::shared_ptr<rocke::Device> emulator;
  std::map<hipStream_t, std::vector<std::function<void()>>> streams;
  std::map<void*, std::unique_ptr<rocke::Allocation>> memory;
};

Gpu& gpu() {
  static auto* gpus =
      new Gpu[]{{rocke::open_emulator("gfx942")}, {rocke::open_emulator("gfx1201")}, {}, {}};
  return gpus[fake_hip().current_device];
}

hipError_t failure(int code) { return static_cast<hipError_t>(fake_hip().last_error = code); }

hipError_t enqueue(hipStream_t stream, std::function<void()> work) {
  gpu().streams[stream].push_back(std::move(work));
  return hipSuccess;
}

hipError_t count_object(int change) {
  fake_hip().live_objects += change;
  return hipSuccess;
}

template <class T, class Value>
hipError_t give(T* to, Value value) {
  *to = value;
  return hipSuccess;
}

// HIP gets no length, and takes the section table for the end of the file.
std::span<const uint8_t> whole_file(const uint8_t* image) {
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  return {image, header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr)};
}

}  // namespace

hipError_t hipInit(unsigned) { return hipSuccess; }
hipError_t hipRuntimeGetVersion(int* version) { return give(version, 60342134); }
const char* hipGetErrorName(hipError_t) { return "hipError"; }
const char* hipGetErrorString(hipError_t) { return "it failed"; }
hipError_t hipGetLastError() {
  return static_cast<hipError_t>(std::exchange(fake_hip().last_error, 0));
}
hipError_t hipGetDeviceCount(int* count) { return give(count, std::size(kArchNames)); }
hipError_t hipGetDevice(int* index) { return give(index, fake_hip().current_device); }
hipError_t hipSetDevice(int index) { return give(&fake_hip().current_device, index); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "Stand-in %d", index);
  std::strcpy(properties->gcnArchName, kArchNames[index]);
  return give(&properties->multiProcessorCount, 10 + index);
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  try {
    for (const auto& work : std::exchange(gpu().streams[stream], {})) work();
  } catch (const rocke::Error& fault) {
    std::fprintf(stderr, "stand-in HIP: %s\n", fault.what());
    return failure(hipErrorIllegalAddress);
  }
  return hipSuccess;
}
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  return give(status, hipStreamCaptureStatusNone);
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }

hipError_t hipMalloc(void** address, size_t bytes) {
  auto allocation = gpu().emulator->allocate(bytes);
  *address = reinterpret_cast<void*>(allocation->address());
  gpu().memory[*address] = std::move(allocation);
  return count_object(1);
}
hipError_t hipFree(void* address) {
  for (const auto& stream : gpu().streams) static_cast<void>(hipStreamSynchronize(stream.first));
  return gpu().memory.erase(address) == 1 ? count_object(-1) : failure(hipErrorInvalidValue);
}
// HIP 7 made the source const. A label gives this one definition the name under either header.
hipError_t copy_to_device(uint64_t, const void*, size_t, hipStream_t) asm("hipMemcpyHtoDAsync");
hipError_t copy_to_device(uint64_t to, const void* from, size_t bytes, hipStream_t stream) {
  return enqueue(stream, [=] { gpu().emulator->copy_to_device(to, from, bytes, {}); });
}
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  return enqueue(stream, [=] {
    gpu().emulator->copy_to_host(to, reinterpret_cast<uint64_t>(from), bytes, {});
  });
}

// Time passes at one millisecond a launch.
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  *event = new ihipEvent_t{};
  return count_object(1);
}
hipError_t hipEventDestroy(hipEvent_t event) {
  delete event;
  return count_object(-1);
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return give(event, ihipEvent_t{stream, fake_hip().launches.size()});
}
hipError_t hipEventSynchronize(hipEvent_t event) { return hipStreamSynchronize(event->stream); }
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  return give(milliseconds, static_cast<float>(stop->launches - start->launches));
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (fake_hip().load_error != 0) return failure(fake_hip().load_error);
  *module = new ihipModule_t{fake_hip().current_device, static_cast<const uint8_t*>(image)};
  return count_object(1);
}
hipError_t hipModuleUnload(hipModule_t module) {
  delete module;
  return count_object(-1);
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  if (fake_hip().function_error != 0) return failure(fake_hip().function_error);
  const auto file = whole_file(module->image);
  module->kernels[name] = {module->device, rocke::read_code_object(file).kernel(name),
                           gpu().emulator->load(file)->function(name)};
  return give(function, &module->kernels[name]);
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t,
                                                              int block_size, size_t) {
  return give(blocks, 1024 / block_size);
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  if (kernel->device != fake_hip().current_device) return failure(hipErrorInvalidHandle);
  if (parameters != nullptr || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END)
    return failure(hipErrorInvalidValue);
  rocke::LaunchPlan plan{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, {}, shared_bytes};
  for (const rocke::KernelParameter& parameter : kernel->metadata.parameters) {
    if (parameter.hidden()) continue;
    if (parameter.offset + parameter.size > *static_cast<size_t*>(extra[3]))
      return failure(hipErrorInvalidValue);
    const uint8_t* value = static_cast<uint8_t*>(extra[1]) + parameter.offset;
    plan.arguments.emplace_back(rocke::Scalar{{value, value + parameter.size}});
  }
  fake_hip().launches.push_back({kernel->device, stream});
  return enqueue(stream, [function = kernel->function, plan] { function->launch({plan}); });
}
