#include "runtime/drivers/fake_cuda.h"

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>

#include "runtime/cuda_abi.h"
#include "runtime/driver.h"

using rocke::testing::fake_cuda;
using rocke::testing::FakeCuda;
namespace ours = rocke::cuda;

static_assert(rocke::kDriverSuccess == CUDA_SUCCESS);
static_assert(rocke::kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(rocke::kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(ours::kErrorInvalidPtx == CUDA_ERROR_INVALID_PTX);
static_assert(ours::kErrorUnsupportedPtxVersion == CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
static_assert(ours::kMapUint8 == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(ours::kMapUint16 == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(ours::kMapUint32 == CU_TENSOR_MAP_DATA_TYPE_UINT32);
static_assert(ours::kMapUint64 == CU_TENSOR_MAP_DATA_TYPE_UINT64);
static_assert(ours::kMapSwizzleNone == CU_TENSOR_MAP_SWIZZLE_NONE);
static_assert(ours::kMapSwizzle32 == CU_TENSOR_MAP_SWIZZLE_32B);
static_assert(ours::kMapSwizzle64 == CU_TENSOR_MAP_SWIZZLE_64B);
static_assert(ours::kMapSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(ours::kMapInterleaveNone == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(ours::kMapPromote128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(ours::kMapFillZero == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(sizeof(ours::EncodedTensorMap) == sizeof(CUtensorMap));
static_assert(alignof(ours::EncodedTensorMap) >= alignof(CUtensorMap));
static_assert(sizeof(ours::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(ours::LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(ours::kLaunchStartsEarly == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(sizeof(ours::LaunchConfig) == sizeof(CUlaunchConfig));
// The other constants and fields are read below through cuda.h's own names.

FakeCuda& rocke::testing::fake_cuda() {
  static FakeCuda state;
  return state;
}

struct CUfunc_st {
  int device;
  std::vector<size_t> parameter_bytes;
  unsigned max_threads = 1024, cluster = 0;
  unsigned static_bytes = 0, dynamic_limit = 48 << 10;
  bool uses_dynamic = false;
};
struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};
struct CUctx_st {
  int device;
};
struct CUevent_st {
  size_t launches = 0;
};

namespace {

// Of shared memory: what a block may opt in to, what a multiprocessor has, and what the driver
// keeps of that for each block.
constexpr unsigned kShared = 227 << 10, kSharedOfUnit = 228 << 10, kReserved = 1 << 10;
CUctx_st primary[] = {{0}, {1}, {2}};
CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::map<CUdeviceptr, size_t> allocations;

int driver_version() {
  const char* given = std::getenv("FAKE_CUDA_VERSION");
  return given ? std::stoi(given) : fake_cuda().version;
}

// From the release history in NVIDIA's PTX manual.
bool reads_ptx(const std::string& version) {
  const std::map<std::string, int> since = {{"8.0", 12000}, {"8.1", 12010}, {"8.4", 12040},
                                            {"8.5", 12050}, {"8.7", 12080}, {"9.0", 13000}};
  return since.contains(version) && since.at(version) <= driver_version();
}

// The rest of a declaration, such as `.align 64 .b8 name[128]` or `.u64 .ptr .global name`.
unsigned declared_bytes(std::istream& words) {
  unsigned bytes = 0;
  std::string word;
  while (words >> word && (word[0] == '.' || std::isdigit(word[0]) != 0))
    if (word[0] == '.' && word.size() > 2 && std::isdigit(word[2]) != 0)
      bytes = std::stoi(word.substr(2)) / 8;
  const size_t open = word.find('[');
  return open == std::string::npos ? bytes
         : word.ends_with("[]")    ? 0
                                   : bytes * std::stoi(word.substr(open + 1));
}

// Gives what ptxas would log, which is nothing if it takes the text.
std::string assemble(std::string text, CUmod_st& module) {
  for (size_t at = 0; (at = text.find("//", at)) != std::string::npos;)
    std::fill(&text[at], &text[std::min(text.find('\n', at), text.size())], ' ');
  std::ranges::replace_if(text, [](char c) { return std::strchr("(),;", c) != nullptr; }, ' ');
  std::istringstream words(text);
  CUfunc_st outside{}, *function = &outside;
  for (std::string word; words >> word;) {
    if (word == "nonsense") return "ptxas: line 2: nonsense";
    if (word == ".entry" && words >> word) {
      function = &(module.functions[word] = outside);
      function->device = fake_cuda().contexts.back();
    }
    if (word == ".param") function->parameter_bytes.push_back(declared_bytes(words));
    if (word == ".maxntid") words >> function->max_threads;
    if (word == ".reqnctapercluster") words >> function->cluster;
    if (word != ".shared") continue;
    const unsigned bytes = declared_bytes(words);
    function->uses_dynamic |= bytes == 0;
    function->static_bytes += bytes;
    function->dynamic_limit -= std::min(function->dynamic_limit, bytes);
    if (function->static_bytes > (driver_version() < 13000 ? 48 << 10 : kShared))
      return "ptxas error: uses too much shared data";
  }
  return "";
}

int current() { return fake_cuda().contexts.empty() ? -1 : fake_cuda().contexts.back(); }

CUresult in_context() { return current() < 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS; }

// Making or freeing an object during a capture needs the relaxed mode.
CUresult count_object(int change) {
  fake_cuda().live_objects += change;
  if (fake_cuda().capturing != nullptr && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    fake_cuda().capture_spoiled = true;
  return in_context();
}

CUresult copy(void* to, const void* from, size_t bytes, CUdeviceptr on_device) {
  const auto after = allocations.upper_bound(on_device);
  if (after == allocations.begin()) return CUDA_ERROR_INVALID_VALUE;
  const auto [start, size] = *std::prev(after);
  if (on_device + bytes > start + size) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(to, from, bytes);
  fake_cuda().bytes_copied += bytes;
  return in_context();
}

rocke::Dim3 cluster_of(const CUlaunchConfig& config) {
  if (config.numAttrs == 0 || config.attrs->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return {};
  const auto& size = config.attrs->value.clusterDim;
  return {size.x, size.y, size.z};
}

bool starts_early(const CUlaunchConfig& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i)
    if (config.attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return config.attrs[i].value.programmaticStreamSerializationAllowed != 0;
  return false;
}

unsigned threads_of(const CUlaunchConfig& config) {
  return config.blockDimX * config.blockDimY * config.blockDimZ;
}

template <class T, class Value>
CUresult give(T* to, Value value) {
  *to = value;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, driver_version()); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "it failed"); }
CUresult cuDeviceGetCount(int* count) { return give(count, 3); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  std::snprintf(name, capacity, "Stand-in %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, device == 2 ? 8 : 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, 0);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, kShared);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &primary[device]);
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, current() < 0 ? nullptr : &primary[current()]);
}
CUresult cuCtxPushCurrent(CUcontext context) {
  fake_cuda().contexts.push_back(context->device);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  cuCtxGetCurrent(context);
  fake_cuda().contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes > size_t{80} << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(mmap(
      nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  allocations[*address] = bytes;
  return count_object(1);
}
CUresult cuMemFree(CUdeviceptr address) {
  munmap(reinterpret_cast<void*>(address), allocations.extract(address).mapped());
  return count_object(-1);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  return copy(reinterpret_cast<void*>(to), from, bytes, to);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  return copy(to, reinterpret_cast<void*>(from), bytes, from);
}

CUresult cuStreamSynchronize(CUstream stream) {
  fake_cuda().capture_spoiled |= stream != nullptr && stream == fake_cuda().capturing;
  return in_context();
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const bool active = stream != nullptr && stream == fake_cuda().capturing;
  return give(status, active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

// Time passes at one millisecond a launch.
CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return count_object(1);
}
CUresult cuEventDestroy(CUevent event) {
  delete event;
  return count_object(-1);
}
CUresult cuEventRecord(CUevent event, CUstream) {
  event->launches = fake_cuda().launches.size();
  return in_context();
}
CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
#undef cuEventElapsedTime  // CUDA 13 renames it; drivers keep the name that CUDA 12 has
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  return give(milliseconds, static_cast<float>(stop->launches - start->launches));
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  if (current() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const std::string text = static_cast<const char*>(image);
  if (!reads_ptx(text.substr(text.find(".version ") + 9, 3)))
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  CUmod_st assembled;
  const std::string log = assemble(text, assembled);
  if (log.empty()) {
    *module = new CUmod_st(std::move(assembled));
    return count_object(1);
  }
  std::map<CUjit_option, void*> given;
  for (unsigned i = 0; i < count; ++i) given[options[i]] = values[i];
  std::snprintf(static_cast<char*>(given.at(CU_JIT_ERROR_LOG_BUFFER)),
                reinterpret_cast<size_t>(given.at(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)), "%s",
                log.c_str());
  return CUDA_ERROR_INVALID_PTX;
}
CUresult cuModuleUnload(CUmodule module) {
  delete module;
  return count_object(-1);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (!module->functions.contains(name)) return CUDA_ERROR_NOT_FOUND;
  return give(function, &module->functions.at(name));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    return give(value, function->max_threads);
  if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return give(value, function->static_bytes);
  if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) return give(value, 0);
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 ||
      value + function->static_bytes > kShared)
    return CUDA_ERROR_INVALID_VALUE;
  return give(&function->dynamic_limit, value);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  ++fake_cuda().occupancy_queries;
  if (threads <= 0) return CUDA_ERROR_INVALID_VALUE;
  if (fake_cuda().nothing_fits || shared_bytes > function->dynamic_limit) return give(blocks, 0);
  const size_t by_memory = kSharedOfUnit / (kReserved + function->static_bytes + shared_bytes);
  return give(blocks, std::min<size_t>({by_memory, 2048U / threads, 32}));
}
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction function,
                                      const CUlaunchConfig* config) {
  const unsigned size = cluster_of(*config).x;
  if (config->gridDimX == 0 || config->gridDimX % size != 0) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  cuOccupancyMaxActiveBlocksPerMultiprocessor(
      clusters, function, static_cast<int>(threads_of(*config)), config->sharedMemBytes);
  return give(clusters, *clusters * 132 / size);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  const auto start = reinterpret_cast<uint64_t>(address);
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0 || rank < 2 || rank > 5 || start % 16 != 0)
    return CUDA_ERROR_INVALID_VALUE;
  for (unsigned axis = 0; axis < rank; ++axis)
    if (shape[axis] == 0 || box[axis] == 0 || box[axis] > 256 || steps[axis] != 1 ||
        (axis > 0 && strides[axis - 1] % 16 != 0))
      return CUDA_ERROR_INVALID_VALUE;
  const FakeCuda::Map fields{
      start, {shape[0], shape[1]}, strides[0], {box[0], box[1]}, type, swizzle, fill};
  std::memcpy(map, &fields, sizeof(fields));
  return in_context();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values,
                          void** extra) {
  if (function->device != current()) return CUDA_ERROR_INVALID_HANDLE;
  if (extra != nullptr || config->sharedMemBytes > function->dynamic_limit ||
      config->gridDimX == 0 || config->gridDimX > INT32_MAX || config->gridDimY > 65535 ||
      config->gridDimZ > 65535 || config->blockDimZ > 64 ||
      threads_of(*config) > function->max_threads)
    return CUDA_ERROR_INVALID_VALUE;
  if (function->cluster != 0 && config->numAttrs > 0 && cluster_of(*config).x != function->cluster)
    return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  // A real kernel would fault later, at its first access.
  if (function->uses_dynamic && config->sharedMemBytes == 0) return CUDA_ERROR_ILLEGAL_ADDRESS;
  FakeCuda::Launched launched{current(),
                              config->hStream,
                              {config->gridDimX, config->gridDimY, config->gridDimZ},
                              {config->blockDimX, config->blockDimY, config->blockDimZ},
                              cluster_of(*config),
                              config->sharedMemBytes,
                              starts_early(*config)};
  for (const size_t size : function->parameter_bytes) {
    const auto* value = static_cast<const uint8_t*>(*values++);
    launched.values.emplace_back(value, value + size);
  }
  fake_cuda().launches.push_back(launched);
  return CUDA_SUCCESS;
}
