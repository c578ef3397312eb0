#include "runtime/drivers/fake_hip.h"

#define __HIP_PLATFORM_AMD__
#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>

#include "emulator/emulator.h"
#include "runtime/code_object.h"
#include "runtime/driver.h"
#include "runtime/hip_abi.h"
#include "support/error.h"
#include "support/numbers.h"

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
static_assert(offsetof(DeviceProperties, multiprocessors) ==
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

struct Gpu {
  std::string name;  // with its settings
  int compute_units;
  std::shared_ptr<rocke::Device> emulator;
  std::map<hipStream_t, std::vector<std::function<void()>>> streams;
  std::map<void*, rocke::Allocation> memory;

  std::string arch() const { return name.substr(0, name.find(':')); }
  bool rdna() const { return name.starts_with("gfx1"); }
  size_t lds_bytes() const { return arch() == "gfx950" ? 160 << 10 : 64 << 10; }
};

std::vector<Gpu>& gpus() {
  static auto& all = *[] {
    const char* given = std::getenv("FAKE_HIP_GPUS");
    std::istringstream words(
        given ? given : "gfx942:sramecc+:xnack-=304 gfx1201=64 gfx90a:xnack-=104 gfx908=120");
    auto* made = new std::vector<Gpu>;
    for (std::string word; words >> word;) {
      const size_t equals = word.find('=');
      made->push_back({word.substr(0, equals), std::stoi(word.substr(equals + 1))});
    }
    return made;
  }();
  return all;
}

Gpu& gpu() {
  Gpu& current = gpus().at(fake_hip().current_device);
  if (!current.emulator) current.emulator = rocke::open_emulator(current.arch());
  return current;
}

bool pairs_compute_units(const Gpu& card) {
  const char* setting = std::getenv("GPU_ENABLE_WGP_MODE");
  return card.rdna() &&
         (!setting || setting == std::string("true") || std::strtol(setting, nullptr, 10) != 0);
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

hipError_t hipInit(unsigned flags) {
  return flags == 0 ? hipSuccess : failure(hipErrorInvalidValue);
}
hipError_t hipRuntimeGetVersion(int* version) { return give(version, fake_hip().version); }
const char* hipGetErrorName(hipError_t) { return "hipError"; }
const char* hipGetErrorString(hipError_t) { return "it failed"; }
hipError_t hipGetLastError() {
  return static_cast<hipError_t>(std::exchange(fake_hip().last_error, 0));
}
hipError_t hipGetDeviceCount(int* count) { return give(count, gpus().size()); }
hipError_t hipGetDevice(int* index) { return give(index, fake_hip().current_device); }
hipError_t hipSetDevice(int index) {
  if (static_cast<size_t>(index) >= gpus().size()) return failure(hipErrorInvalidDevice);
  return give(&fake_hip().current_device, index);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  if (static_cast<size_t>(index) >= gpus().size()) return failure(hipErrorInvalidDevice);
  const Gpu& card = gpus()[index];
  const int pair = pairs_compute_units(card) ? 2 : 1;
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "Stand-in %d", index);
  std::strcpy(properties->gcnArchName, card.name.c_str());
  properties->warpSize = card.rdna() ? 32 : 64;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 32 * properties->warpSize * pair;
  properties->sharedMemPerBlock = properties->maxSharedMemoryPerMultiProcessor = card.lds_bytes();
  properties->maxGridSize[0] = INT32_MAX;
  properties->maxGridSize[1] = properties->maxGridSize[2] = 1 << 16;
  return give(&properties->multiProcessorCount, card.compute_units / pair);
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
  *address = reinterpret_cast<void*>(allocation.address);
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
  if (rocke::read_code_object(whole_file(static_cast<const uint8_t*>(image))).arch != gpu().arch())
    return failure(hipErrorNoBinaryForGpu);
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
  fake_hip().last_function = &module->kernels[name];
  return give(function, &module->kernels[name]);
}

// HIP looks for "true" where LLVM's metadata has 1, so it takes an RDNA kernel to have two SIMDs.
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t kernel,
                                                              int threads, size_t shared_bytes) {
  if (threads <= 0) return failure(hipErrorInvalidValue);
  if (threads > 1024) return give(blocks, 0);
  const Gpu& card = gpus().at(kernel->device);
  const rocke::KernelMetadata& uses = kernel->metadata;
  // ROCm 6.0 knows the larger register file of gfx90a and gfx940 alone.
  const bool first_release = fake_hip().version < 60100000;
  const bool unified = card.arch() == "gfx90a" || (card.arch() != "gfx908" && !first_release);
  const auto [file, granule] = card.rdna() ? std::pair(1536U, 24U)
                               : unified   ? std::pair(512U, 8U)
                                           : std::pair(256U, 4U);
  unsigned waves = file / rocke::round_up(std::max(uses.vgprs, 1U), granule);
  if (waves == 0 && !first_release) return failure(hipErrorUnknown);
  waves = card.rdna() ? std::min(waves, 16U)
                      : std::min({waves, 8U, 800 / rocke::round_up(std::max(uses.sgprs, 1U), 16U)});
  const size_t by_waves =
      waves * (card.rdna() ? 2 : 4) / rocke::ceil_div<unsigned>(threads, uses.wave_size);
  const size_t lds = uses.lds_bytes + shared_bytes;
  return give(blocks, lds == 0 ? by_waves : std::min(by_waves, card.lds_bytes() / lds));
}

int rocke::testing::hip_occupancy(int threads) {
  int blocks = -1;
  static_cast<void>(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
      &blocks, static_cast<hipFunction_t>(fake_hip().last_function), threads, 0));
  return blocks;
}

// hip_ext.h declares this, but needs HIP's own compiler.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" hipError_t hipExtModuleLaunchKernel(hipFunction_t kernel, uint32_t threads_x,
                                               uint32_t threads_y, uint32_t threads_z,
                                               uint32_t block_x, uint32_t block_y, uint32_t block_z,
                                               size_t shared_bytes, hipStream_t stream,
                                               void** parameters, void** extra, hipEvent_t,
                                               hipEvent_t, uint32_t) {
  if (kernel->device != fake_hip().current_device) return failure(hipErrorInvalidHandle);
  const uint32_t block = block_x * block_y * block_z;
  if (threads_x == 0 || threads_y == 0 || threads_z == 0 || block == 0 || block > 1024 ||
      shared_bytes > gpu().lds_bytes() || parameters != nullptr)
    return failure(hipErrorInvalidValue);
  if (block > kernel->metadata.max_block_size) return failure(hipErrorLaunchFailure);
  if (extra != nullptr &&
      (extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
       extra[4] != HIP_LAUNCH_PARAM_END))
    return failure(hipErrorInvalidValue);
  rocke::LaunchPlan plan{{threads_x / block_x, threads_y / block_y, threads_z / block_z},
                         {block_x, block_y, block_z},
                         {},
                         static_cast<uint32_t>(shared_bytes)};
  for (const rocke::KernelParameter& parameter : kernel->metadata.parameters) {
    if (parameter.hidden()) continue;
    if (extra == nullptr || parameter.offset + parameter.size > *static_cast<size_t*>(extra[3]))
      return failure(hipErrorInvalidValue);
    const uint8_t* value = static_cast<uint8_t*>(extra[1]) + parameter.offset;
    plan.arguments.emplace_back(rocke::Scalar{{value, value + parameter.size}});
  }
  fake_hip().launches.push_back({kernel->device, stream, plan.grid});
  return enqueue(stream, [function = kernel->function, plan] { function->launch({plan}); });
}

// Of the releases' limits on y and z, this has the strictest.
hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  if (grid_x > INT32_MAX || grid_y > 1 << 16 || grid_z > 1 << 16)
    return failure(hipErrorInvalidValue);
  if (uint64_t{grid_x} * block_x > UINT32_MAX) return failure(hipErrorInvalidConfiguration);
  return hipExtModuleLaunchKernel(kernel, grid_x * block_x, grid_y * block_y, grid_z * block_z,
                                  block_x, block_y, block_z, shared_bytes, stream, parameters,
                                  extra, nullptr, nullptr, 0);
}
