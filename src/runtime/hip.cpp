#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "runtime/code_object.h"
#include "runtime/gpu_device.h"
#include "runtime/hip_abi.h"
#include "runtime/launch_checks.h"
#include "support/error.h"
#include "target/instruction_set.h"
#include "target/target.h"

namespace rocke {
namespace {

std::mutex folders_mutex;
std::vector<std::string> added_folders;

Vendor amd() {
  std::vector<std::string> prefixes;
  {
    const std::scoped_lock lock(folders_mutex);
    for (const std::string& folder : added_folders) prefixes.push_back(folder + "/");
  }
  prefixes.emplace_back("");  // the loader's own path
  if (const auto rocm = environment("ROCM_PATH")) prefixes.push_back(*rocm + "/lib/");
  prefixes.emplace_back("/opt/rocm/lib/");

  Vendor vendor{
      .kind = DeviceKind::Hip,
      .name = "hip",
      .title = "HIP",
      .library = "libamdhip64.so",
      .override_variable = "ROCKE_HIP_LIBRARY",
      .install_advice = "Install ROCm 6 or later or PyTorch for ROCm",
      .oldest = "ROCm 6",
      .node = "/dev/kfd",
      .permission_advice =
          "Join its group (usually `sudo usermod -aG render $USER`) and log in again",
      .hiding_variables = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}};
  for (const std::string& prefix : prefixes)
    for (const char* suffix : {".7", ".6", ""})
      vendor.candidates.push_back(format("{}{}{}", prefix, vendor.library, suffix));
  return vendor;
}

class Hip final : public Driver {
 public:
  Hip() : Driver(amd()) {}

  std::string error_text(int result) const override {
    take_last_error();  // or PyTorch would report it as the failure of its next kernel
    return format("{} ({}, {})", error_string(result), error_name(result), result);
  }

  std::string version() const override {
    int number = 0;
    if (version_number(&number) != kDriverSuccess) return "";
    return format("{}.{}", number / 10'000'000, number / 100'000 % 100);
  }

  const char* (*error_name)(int result) = required("hipGetErrorName");
  const char* (*error_string)(int result) = required("hipGetErrorString");
  int (*take_last_error)() = required("hipGetLastError");
  int (*get_device)(int* index) = required("hipGetDevice");
  int (*set_device)(int index) = required("hipSetDevice");
  // The plain name fills an older struct.
  int (*properties)(hip::DeviceProperties* properties,
                    int index) = required("hipGetDevicePropertiesR0600");
  int (*module_load)(void** module, const void* image) = required("hipModuleLoadData");
  int (*launch)(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                void** parameters, void** extra) = required("hipModuleLaunchKernel");
  int (*launch_threads)(void* function, uint32_t threads_x, uint32_t threads_y, uint32_t threads_z,
                        uint32_t block_x, uint32_t block_y, uint32_t block_z, size_t shared_bytes,
                        void* stream, void** parameters, void** extra, void* start_event,
                        void* stop_event, uint32_t flags) = if_present("hipExtModuleLaunchKernel");
};

const Hip& hip_api() {
  static const Hip& loaded = *new Hip;
  return loaded;
}

class HipModule final : public Module, public std::enable_shared_from_this<HipModule> {
 public:
  HipModule(const GpuDevice& owner, std::span<const uint8_t> binary)
      : device(owner), file(binary.begin(), binary.end()), object(read_code_object(file)) {
    handle = device.own(load(), hip_api().module_unload);
    object.image = {};
  }

  std::vector<std::string> kernel_names() const override { return object.kernel_names(); }
  std::shared_ptr<Function> function(std::string_view name) override;

  const GpuDevice& device;
  const std::vector<uint8_t> file;  // HIP may read it for as long as the module is loaded
  CodeObject object;
  std::shared_ptr<void> handle;

 private:
  void* load() const {
    const DeviceInfo& info = device.info();
    if (object.arch != info.arch && !object.arch.ends_with("-generic"))
      fail("this code object is for {0}, but {1} is a {2}. Compile it with arch=\"{2}\".",
           object.arch, info.name, info.arch);
    const GpuDevice::Setup setup(device);
    void* loaded = nullptr;
    const int result = hip_api().module_load(&loaded, file.data());
    if (result == hip::kErrorNoBinaryForGpu)
      fail<DeviceError>(
          "{}: HIP {} refused a {} code object of format version {}: {}. Its xnack and sramecc "
          "settings may differ from the device's, and version 6 needs ROCm 6.3.",
          info.name, hip_api().version(), object.arch, object.version,
          hip_api().error_text(result));
    device.check(result, "load the code object");
    return loaded;
  }
};

class HipFunction final : public Function {
 public:
  HipFunction(std::shared_ptr<HipModule> module, const KernelMetadata& kernel)
      : module_(std::move(module)), kernel_(kernel) {
    for (const KernelParameter& parameter : kernel.parameters)
      if (!parameter.hidden())
        explicit_bytes_ = std::max<size_t>(explicit_bytes_, parameter.offset + parameter.size);
  }

  const std::string& name() const override { return kernel_.name; }

  void launch(const Launch& launch) override {
    const LaunchPlan& plan = launch.plan;
    std::vector<uint8_t> arguments = pack_launch(module_->object, kernel_, plan);
    size_t size = explicit_bytes_;  // HIP fills in the hidden arguments
    std::array extra = {key(hip::kLaunchBuffer), static_cast<void*>(arguments.data()),
                        key(hip::kLaunchBufferSize), static_cast<void*>(&size),
                        key(hip::kLaunchEnd)};
    const GpuDevice::Current current(module_->device);
    module_->device.check_launch(enqueue(plan, launch.stream, size == 0 ? nullptr : extra.data()),
                                 name());
  }

  // HIP's own answer is not used. ROCm 6.0 takes MI300X to have half its registers and says 0 for
  // a large tile, and on RDNA every release counts the LDS of half a workgroup processor.
  int resident_clusters(const LaunchPlan& plan) override {
    check_geometry(name(), {plan.cluster, plan.block, plan.cluster, plan.shared_bytes},
                   launch_limits(module_->object, kernel_));
    const DeviceInfo& info = module_->device.info();
    const Target& gpu = target(info.arch);
    const auto registers = [](uint32_t count) { return static_cast<int>(std::min(count, 1024U)); };
    const int each =
        gpu.resident_workgroups(static_cast<int>(plan.block.x * plan.block.y * plan.block.z),
                                static_cast<int>(kernel_.lds_bytes + plan.shared_bytes),
                                registers(kernel_.vgprs), registers(kernel_.sgprs));
    return std::max(each, 1) * std::max(info.compute_units / gpu.compute_units_of_processor, 1);
  }

 private:
  static void* key(uintptr_t value) { return reinterpret_cast<void*>(value); }

  int enqueue(const LaunchPlan& plan, Stream stream, void** extra) const {
    const Dim3 grid = plan.grid, block = plan.block;
    // The usual call limits y and z further than the hardware does, in some releases to this.
    constexpr uint32_t kAlwaysAllowed = 1 << 16;
    if (std::max(grid.y, grid.z) > kAlwaysAllowed && hip_api().launch_threads != nullptr)
      return hip_api().launch_threads(handle_, grid.x * block.x, grid.y * block.y, grid.z * block.z,
                                      block.x, block.y, block.z, plan.shared_bytes, stream.handle,
                                      nullptr, extra, nullptr, nullptr, 0);
    return hip_api().launch(handle_, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                            plan.shared_bytes, stream.handle, nullptr, extra);
  }

  std::shared_ptr<HipModule> module_;
  const KernelMetadata& kernel_;
  void* handle_ = module_->device.find_function(module_->handle.get(), kernel_.name);
  size_t explicit_bytes_ = 0;
};

std::shared_ptr<Function> HipModule::function(std::string_view name) {
  return std::make_shared<HipFunction>(shared_from_this(), object.kernel(name));
}

// On RDNA, HIP counts pairs of compute units, unless this setting of its own turns that off.
bool counts_workgroup_processors(std::string_view arch) {
  const InstructionSet* isa = find_instruction_set(arch);
  if (!isa || !isa->workgroup_processors) return false;
  constexpr const char* kSetting = "GPU_ENABLE_WGP_MODE";
  const std::string value = environment(kSetting).value_or("");
  return !environment_has(kSetting) || value == "true" ||
         std::strtol(value.c_str(), nullptr, 10) != 0;
}

DeviceInfo describe_hip(int index) {
  DeviceInfo info{.kind = DeviceKind::Hip, .index = index, .name = format("hip:{}", index)};
  hip::DeviceProperties properties{};
  hip_api().check(hip_api().properties(&properties, index), info.name, "read its properties");
  properties.name.back() = properties.arch.back() = '\0';
  info.arch.assign(properties.arch.data(), std::strcspn(properties.arch.data(), ":"));
  info.product = properties.name.data();
  info.compute_units =
      properties.multiprocessors * (counts_workgroup_processors(info.arch) ? 2 : 1);
  return info;
}

class HipDevice final : public GpuDevice {
 public:
  explicit HipDevice(int index) : GpuDevice(hip_api(), describe_hip(index)) {}

  std::shared_ptr<Module> load(std::span<const uint8_t> binary) override {
    return std::make_shared<HipModule>(*this, binary);
  }

 private:
  int enter() const override {
    int previous = 0;
    check(hip_api().get_device(&previous), "read the current device");
    if (previous != info().index) check(hip_api().set_device(info().index), "make it current");
    return previous;
  }

  void leave(int previous) const noexcept override {
    if (previous != info().index) hip_api().set_device(previous);
  }
};

}  // namespace

void add_hip_folder(const std::string& folder) {
  const std::scoped_lock lock(folders_mutex);
  added_folders.push_back(folder);
}

DriverStatus hip_status() {
  return probe(amd(), []() -> const Driver& { return hip_api(); });
}

std::shared_ptr<Device> open_hip_device(int index) {
  return open_gpu(DeviceKind::Hip, index, hip_status,
                  [](int i) -> std::shared_ptr<Device> { return std::make_shared<HipDevice>(i); });
}

}  // namespace rocke
