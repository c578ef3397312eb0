#include <algorithm>
#include <atomic>
#include <limits>
#include <map>
#include <mutex>

#include "runtime/code_object.h"
#include "runtime/cuda_abi.h"
#include "runtime/gpu_device.h"
#include "runtime/launch_checks.h"
#include "runtime/ptx.h"
#include "runtime/scratch.h"
#include "support/error.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke {
namespace {

constexpr uint32_t kSharedBytesWithoutOptIn = 48 << 10;
constexpr uint32_t kPortableClusterSize = 8;
constexpr Dim3 kMaxGrid = {std::numeric_limits<int32_t>::max(), 65535, 65535};
constexpr size_t kMaxMapRank = 5;

Vendor nvidia() {
  return {.kind = DeviceKind::Cuda,
          .name = "cuda",
          .title = "CUDA",
          .library = "libcuda.so",
          .candidates = {"libcuda.so.1"},
          .override_variable = "ROCKE_CUDA_LIBRARY",
          .install_advice = "Install NVIDIA's driver",
          .oldest = "a driver for CUDA 12.0",
          .node = "/dev/nvidiactl",
          .permission_advice = "Join its group and log in again",
          .hiding_variables = {"CUDA_VISIBLE_DEVICES"}};
}

std::string release_name(int number) { return format("{}.{}", number / 1000, number % 1000 / 10); }

class Cuda final : public Driver {
 public:
  Cuda() : Driver(nvidia()) {}

  std::string error_text(int result) const override {
    const char *name = nullptr, *text = nullptr;
    error_name(result, &name);
    error_string(result, &text);
    if (name == nullptr || text == nullptr) return format("error {}", result);
    return format("{} ({}, {})", text, name, result);
  }

  std::string version() const override {
    int number = 0;
    if (version_number(&number) != kDriverSuccess) return "";
    return release_name(number);
  }

  int (*error_name)(int result, const char** name) = required("cuGetErrorName");
  int (*error_string)(int result, const char** text) = required("cuGetErrorString");
  int (*device_get)(int* device, int index) = required("cuDeviceGet");
  int (*device_name)(char* name, int capacity, int device) = required("cuDeviceGetName");
  int (*device_attribute)(int* value, int attribute, int device) = required("cuDeviceGetAttribute");
  int (*retain_primary_context)(void** context, int device) = required("cuDevicePrimaryCtxRetain");
  int (*current_context)(void** context) = required("cuCtxGetCurrent");
  int (*push_context)(void* context) = required("cuCtxPushCurrent_v2");
  int (*pop_context)(void** context) = required("cuCtxPopCurrent_v2");
  int (*module_load)(void** module, const void* image, unsigned count, int* options,
                     void** values) = required("cuModuleLoadDataEx");
  int (*function_attribute)(int* value, int attribute,
                            void* function) = required("cuFuncGetAttribute");
  int (*set_function_attribute)(void* function, int attribute,
                                int value) = required("cuFuncSetAttribute");
  int (*launch)(const cuda::LaunchConfig* config, void* function, void** parameters,
                void** extra) = required("cuLaunchKernelEx");
  int (*blocks_per_unit)(int* blocks, void* function, int block_size, size_t shared_bytes) =
      required("cuOccupancyMaxActiveBlocksPerMultiprocessor");
  int (*active_clusters)(int* clusters, void* function, const cuda::LaunchConfig* config) =
      required("cuOccupancyMaxActiveClusters");
  int (*encode_tensor_map)(cuda::EncodedTensorMap* map, int type, uint32_t rank, uint64_t address,
                           const uint64_t* shape, const uint64_t* stride_bytes, const uint32_t* box,
                           const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill) = required("cuTensorMapEncodeTiled");
  int (*encode_im2col)(cuda::EncodedTensorMap* map, int type, uint32_t rank, uint64_t address,
                       const uint64_t* shape, const uint64_t* stride_bytes, const int* lower,
                       const int* upper, uint32_t channels, uint32_t pixels, const uint32_t* steps,
                       int interleave, int swizzle, int promotion,
                       int fill) = if_present("cuTensorMapEncodeIm2col");
};

const Cuda& api() {
  static const Cuda& loaded = *new Cuda;
  return loaded;
}

int device_handle(int index) {
  int device = 0;
  api().check(api().device_get(&device, index), format("cuda:{}", index), "find the device");
  return device;
}

int device_attribute(int index, int attribute) {
  int value = 0;
  api().check(api().device_attribute(&value, attribute, device_handle(index)),
              format("cuda:{}", index), "read its attributes");
  return value;
}

// A copy never looks at the elements, so their size is all that the map needs.
int map_type(uint32_t element_bytes) {
  switch (element_bytes) {
    case 1: return cuda::kMapUint8;
    case 2: return cuda::kMapUint16;
    case 4: return cuda::kMapUint32;
    case 8: return cuda::kMapUint64;
    default: fail("a tensor map has elements of 1, 2, 4 or 8 bytes, not {}.", element_bytes);
  }
}

int map_swizzle(uint32_t bytes) {
  switch (bytes) {
    case 0: return cuda::kMapSwizzleNone;
    case 32: return cuda::kMapSwizzle32;
    case 64: return cuda::kMapSwizzle64;
    case 128: return cuda::kMapSwizzle128;
    default: fail("a tensor map swizzles 0, 32, 64 or 128 bytes, not {}.", bytes);
  }
}

void encode_windows(const TensorMap& map, cuda::EncodedTensorMap& encoded) {
  const size_t rank = map.shape.size();
  if (rank > kMaxMapRank || map.windows.size() + 2 != rank || map.box.size() != 2 ||
      map.stride_bytes.size() != rank - 1)
    fail(
        "an im2col map has 3 to {} axes, two box sizes, and windows for all but the outer two "
        "axes.",
        kMaxMapRank);
  if (api().encode_im2col == nullptr) fail<DeviceError>("this CUDA driver has no im2col maps.");
  std::array<int, kMaxMapRank> lower{}, upper{};
  std::array<uint32_t, kMaxMapRank> steps = {1, 1, 1, 1, 1};
  for (size_t i = 0; i < map.windows.size(); ++i) {
    lower[i] = map.windows[i].lower;
    upper[i] = map.windows[i].upper;
    steps[i + 1] = map.windows[i].stride;
  }
  const int result = api().encode_im2col(
      &encoded, map_type(map.element_bytes), static_cast<uint32_t>(rank), map.address,
      map.shape.data(), map.stride_bytes.data(), lower.data(), upper.data(), map.box[0], map.box[1],
      steps.data(), cuda::kMapInterleaveNone, map_swizzle(map.swizzle_bytes), cuda::kMapPromote128,
      cuda::kMapFillZero);
  if (result != kDriverSuccess)
    fail("CUDA refused an im2col map of shape ({}), strides ({}) bytes and box ({}): {}.",
         join(map.shape), join(map.stride_bytes), join(map.box), api().error_text(result));
}

void encode(const TensorMap& map, cuda::EncodedTensorMap& encoded) {
  if (!map.windows.empty()) return encode_windows(map, encoded);
  const size_t rank = map.shape.size();
  if (rank == 0 || rank > kMaxMapRank || map.box.size() != rank ||
      map.stride_bytes.size() != rank - 1)
    fail(
        "a tensor map has 1 to {} axes, a box size for each and a stride for all but the first; "
        "this one has {} axes, {} box sizes and {} strides.",
        kMaxMapRank, rank, map.box.size(), map.stride_bytes.size());
  std::array<uint64_t, kMaxMapRank> strides{};  // the driver refuses null, even for one axis
  std::ranges::copy(map.stride_bytes, strides.begin());
  constexpr std::array<uint32_t, kMaxMapRank> kEveryElement = {1, 1, 1, 1, 1};
  const int result = api().encode_tensor_map(
      &encoded, map_type(map.element_bytes), static_cast<uint32_t>(rank), map.address,
      map.shape.data(), strides.data(), map.box.data(), kEveryElement.data(),
      cuda::kMapInterleaveNone, map_swizzle(map.swizzle_bytes), cuda::kMapPromote128,
      cuda::kMapFillZero);
  if (result != kDriverSuccess)
    fail(
        "CUDA refused a tensor map at {:#x} of {}-byte elements, shape ({}), strides ({}) bytes, "
        "box ({}), swizzle {}: {}. The address, the strides and a box row must be multiples of 16 "
        "bytes, a box side at most 256, and a box row no longer than the swizzle.",
        map.address, map.element_bytes, join(map.shape), join(map.stride_bytes), join(map.box),
        map.swizzle_bytes, api().error_text(result));
}

class CudaFunction final : public Function {
 public:
  CudaFunction(const GpuDevice& device, std::shared_ptr<void> module, PtxEntry entry)
      : device_(device), module_(std::move(module)), entry_(std::move(entry)) {
    const GpuDevice::Setup setup(device_);
    static_bytes_ = attribute(cuda::kFunctionStaticSharedBytes);
    limits_ = {.block_size = attribute(cuda::kFunctionMaxThreads),
               .static_lds_bytes = static_bytes_ + entry_.lds_bytes,
               .lds_bytes = static_cast<uint32_t>(
                   device_attribute(device.info().index, cuda::kDeviceSharedBytesOptIn)),
               .grid = kMaxGrid,
               .cluster_size = kPortableClusterSize};
    // Graphs record such launches from CUDA 12.3.
    int driver = 0;
    starts_early_ =
        entry_.starts_early && api().version_number(&driver) == kDriverSuccess && driver >= 12030;
  }

  const std::string& name() const override { return entry_.name; }

  void launch(const Launch& launch) override {
    const LaunchPlan& plan = launch.plan;
    check_argument_count(name(), plan.arguments.size(), entry_.parameter_bytes.size());
    for (size_t i = 0; i < entry_.parameter_bytes.size(); ++i)
      check_argument_size(name(), i, "", plan.arguments[i], entry_.parameter_bytes[i]);
    const GpuDevice::Current current(device_);
    admit(plan);

    // The driver copies every value during the call, also into a graph that is being captured.
    std::vector<cuda::EncodedTensorMap> maps;
    std::vector<const void*> values;
    values.reserve(plan.arguments.size());
    for (const Argument& argument : plan.arguments) {
      if (const auto* pointer = std::get_if<Pointer>(&argument)) {
        values.push_back(&pointer->address);
      } else if (const auto* scalar = std::get_if<Scalar>(&argument)) {
        values.push_back(scalar->bytes.data());
      } else {
        maps.reserve(plan.arguments.size());  // so that earlier maps never move
        encode(std::get<TensorMap>(argument), maps.emplace_back());
        values.push_back(&maps.back());
      }
    }
    Attributes attributes;
    cuda::LaunchConfig config = configure(plan, launch.stream, attributes);
    if (starts_early_) attributes.at(config.attribute_count++) = {cuda::kLaunchStartsEarly, {1}};
    device_.check_launch(api().launch(&config, handle_, const_cast<void**>(values.data()), nullptr),
                         name());
  }

  uint32_t local_bytes() const {
    const GpuDevice::Setup setup(device_);
    return attribute(cuda::kFunctionLocalBytes);
  }

  int resident_clusters(const LaunchPlan& plan) override {
    const std::array key = {plan.block.x,   plan.block.y,   plan.block.z,     plan.cluster.x,
                            plan.cluster.y, plan.cluster.z, plan.shared_bytes};
    const std::scoped_lock lock(mutex_);
    if (const auto found = resident_.find(key); found != resident_.end()) return found->second;

    const LaunchPlan shape{plan.cluster, plan.block, plan.cluster, plan.shared_bytes};
    const GpuDevice::Setup setup(device_);
    admit(shape);
    Attributes attributes;
    const cuda::LaunchConfig config = configure(shape, {}, attributes);
    const bool single = shape.cluster == Dim3{};
    const auto threads = static_cast<int>(shape.block.x * shape.block.y * shape.block.z);
    int count = 0;
    device_.check(single ? api().blocks_per_unit(&count, handle_, threads, config.shared_bytes)
                         : api().active_clusters(&count, handle_, &config),
                  "compute a kernel's occupancy");
    // If none really fits, the launch says why. An empty grid would hide that.
    return resident_[key] = std::max(count, 1) * (single ? device_.info().compute_units : 1);
  }

 private:
  using Attributes = std::array<cuda::LaunchAttribute, 2>;

  uint32_t attribute(int which) const {
    int value = 0;
    device_.check(api().function_attribute(&value, which, handle_), "read a kernel's attributes");
    return static_cast<uint32_t>(value);
  }

  // `attributes` must outlive the result.
  cuda::LaunchConfig configure(const LaunchPlan& plan, Stream stream,
                               Attributes& attributes) const {
    attributes[0] = {cuda::kLaunchClusterDimension, plan.cluster};
    return {plan.grid,     plan.block,        entry_.lds_bytes + plan.shared_bytes,
            stream.handle, attributes.data(), plan.cluster == Dim3{} ? 0U : 1U};
  }

  // Checks the plan's geometry, and opts in to the shared memory that it needs.
  void admit(const LaunchPlan& plan) {
    check_geometry(name(), plan, limits_);
    const uint32_t dynamic = entry_.lds_bytes + plan.shared_bytes;
    if (opted_in_ || dynamic == 0 || static_bytes_ + dynamic <= kSharedBytesWithoutOptIn) return;
    // Always the maximum, so that threads which race here agree.
    const auto most = static_cast<int>(limits_.lds_bytes - static_bytes_);
    device_.check(api().set_function_attribute(handle_, cuda::kFunctionMaxDynamicSharedBytes, most),
                  "raise a kernel's shared memory limit");
    opted_in_ = true;
  }

  const GpuDevice& device_;
  std::shared_ptr<void> module_;
  PtxEntry entry_;
  void* handle_ = device_.find_function(module_.get(), entry_.name);
  uint32_t static_bytes_ = 0;  // of shared memory. The limits count the entry's own with it.
  LaunchLimits limits_;
  bool starts_early_ = false;
  std::atomic<bool> opted_in_ = false;
  std::mutex mutex_;
  std::map<std::array<uint32_t, 7>, int> resident_;  // the answers so far, since each plan asks
};

class CudaModule final : public Module {
 public:
  CudaModule(const GpuDevice& device, const std::string& ptx)
      : device_(device), ptx_(read_ptx(ptx)), handle_(device.own(load(ptx), api().module_unload)) {}

  std::vector<std::string> kernel_names() const override {
    std::vector<std::string> names(ptx_.entries.size());
    std::ranges::transform(ptx_.entries, names.begin(), &PtxEntry::name);
    return names;
  }

  std::shared_ptr<Function> function(std::string_view name) override {
    const auto entry = std::ranges::find(ptx_.entries, name, &PtxEntry::name);
    if (entry == ptx_.entries.end())
      fail("the module has no kernel {}. It has {}.", in_quotes(name),
           ptx_.entries.empty() ? "none" : join(kernel_names(), ", ", in_quotes));
    return std::make_shared<CudaFunction>(device_, handle_, *entry);
  }

 private:
  void* load(const std::string& ptx) const {
    std::vector<char> log(16 << 10);
    std::array options = {cuda::kJitErrorLog, cuda::kJitErrorLogBytes};
    std::array values = {static_cast<void*>(log.data()), reinterpret_cast<void*>(log.size() - 1)};
    const GpuDevice::Setup setup(device_);
    void* handle = nullptr;
    const int result =
        api().module_load(&handle, ptx.c_str(), options.size(), options.data(), values.data());
    if (result == kDriverSuccess) return handle;

    if (int driver = 0;
        api().version_number(&driver) == kDriverSuccess && driver < ptx_.oldest_driver)
      fail<DeviceError>(
          "{}: this kernel is PTX {}, which needs a driver for CUDA {} or later, but the driver is "
          "for CUDA {}. Update NVIDIA's driver.",
          device_.info().name, ptx_.version, release_name(ptx_.oldest_driver),
          release_name(driver));
    const std::string message =
        format("{} ({}, CUDA {}) cannot load this PTX: {}.\n{}", device_.info().name,
               device_.info().arch, api().version(), api().error_text(result), log.data());
    if (result == cuda::kErrorInvalidPtx) throw CompileError(message);
    if (result == cuda::kErrorUnsupportedPtxVersion)
      throw DeviceError(message + "\nUpdate NVIDIA's driver.");
    throw DeviceError(message);
  }

  const GpuDevice& device_;
  PtxModule ptx_;
  std::shared_ptr<void> handle_;
};

DeviceInfo describe(int index) {
  DeviceInfo info{.kind = DeviceKind::Cuda, .index = index, .name = format("cuda:{}", index)};
  std::array<char, 256> product{};
  api().check(api().device_name(product.data(), product.size() - 1, device_handle(index)),
              info.name, "read its name");
  info.product = product.data();
  const std::string arch = format("sm_{}{}", device_attribute(index, cuda::kDeviceCapabilityMajor),
                                  device_attribute(index, cuda::kDeviceCapabilityMinor));
  info.arch = find_arch(arch).value_or(arch);
  info.compute_units = device_attribute(index, cuda::kDeviceMultiprocessors);
  return info;
}

class CudaDevice final : public GpuDevice {
 public:
  explicit CudaDevice(int index) : GpuDevice(api(), describe(index)) {}

  std::shared_ptr<Module> load(std::span<const uint8_t> binary) override {
    return std::make_shared<CudaModule>(*this, std::string(binary.begin(), binary.end()));
  }

 private:
  // The primary context is the one that PyTorch and the CUDA runtime use. It takes hundreds of
  // megabytes, so a device that is only listed does not get one.
  void* context() const {
    if (context_ == nullptr) {
      void* retained = nullptr;
      check(api().retain_primary_context(&retained, device_handle(info().index)),
            "create a context");
      context_ = retained;
    }
    return context_;
  }

  int enter() const override {
    void* current = nullptr;
    check(api().current_context(&current), "read the current context");
    if (current == context()) return 0;
    check(api().push_context(context()), "make it current");
    return 1;
  }

  void leave(int pushed) const noexcept override {
    void* popped = nullptr;
    if (pushed != 0) api().pop_context(&popped);
  }

  mutable std::atomic<void*> context_ = nullptr;
};

}  // namespace

uint32_t scratch_bytes(const Function& function, std::span<const uint8_t> binary) {
  if (const auto* of_cuda = dynamic_cast<const CudaFunction*>(&function))
    return of_cuda->local_bytes();
  return read_code_object(binary).kernel(function.name()).scratch_bytes;
}

DriverStatus cuda_status() {
  return probe(nvidia(), []() -> const Driver& { return api(); });
}

std::shared_ptr<Device> open_cuda_device(int index) {
  return open_gpu(DeviceKind::Cuda, index, cuda_status,
                  [](int i) -> std::shared_ptr<Device> { return std::make_shared<CudaDevice>(i); });
}

}  // namespace rocke
