// The emulator behind the Device interface: memory, modules and the set-up of a launch.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

#include "emulator/dispatch.h"
#include "emulator/emulator.h"
#include "emulator/timing/launch_model.h"
#include "emulator/timing/recording.h"
#include "emulator/wave.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke::emu {
namespace {

std::atomic<void (*)(const EmulatorProgress&)> default_progress = nullptr;

void print_warnings(std::span<const KernelWarning> warnings) {
  for (const KernelWarning& warning : warnings)
    std::fprintf(stderr, "rocke: warning: %s\n", warning.message.c_str());
}

std::atomic<void (*)(std::span<const KernelWarning>)> default_warnings = print_warnings;

constexpr std::array<std::string_view, 8> kFaultNames = {
    "out-of-bounds", "missing-wait", "race",        "hazard",
    "uninitialized", "deadlock",     "unsupported", "assertion"};

bool strict_by_default() {
  const std::string value = environment("ROCKE_STRICT").value_or("0");
  if (value != "0" && value != "1") fail("ROCKE_STRICT is {}; it takes 0 or 1.", in_quotes(value));
  return value == "1";
}

// Host memory that stands for device memory. A gap follows it, so that an access just past its end
// cannot land in another block.
class Block {
 public:
  explicit Block(uint64_t bytes) : bytes_(bytes) {
    if (bytes < uint64_t{1} << 46) storage_.reset(std::calloc(bytes + 2 * kAlignment, 1));
    if (!storage_)
      fail<DeviceError>("the emulator cannot allocate {} bytes of host memory.", bytes);
  }

  uint64_t address() const {
    return (reinterpret_cast<uint64_t>(storage_.get()) + kAlignment - 1) & ~(kAlignment - 1);
  }
  std::span<uint8_t> bytes() const { return {host_pointer(address()), bytes_}; }
  MemoryRange range(std::string label, bool writable) const {
    return {address(), bytes_, writable, std::move(label)};
  }

 private:
  static constexpr uint64_t kAlignment = 256;
  std::unique_ptr<void, void (*)(void*)> storage_{nullptr, std::free};
  uint64_t bytes_;
};

class Emulator : public Device, public std::enable_shared_from_this<Emulator> {
 public:
  Emulator(const Arch& arch, std::string_view name, EmulatorOptions options)
      : arch(arch),
        options(std::move(options)),
        info_{.kind = DeviceKind::Emulator,
              .name = format("emu:{}", name),
              .arch = std::string(arch.name),
              .product = format("emulated {}", arch.name),
              .compute_units = this->options.compute_units} {}

  const DeviceInfo& info() const override { return info_; }
  std::shared_ptr<Module> load(std::span<const uint8_t> binary) override;

  Allocation allocate(uint64_t bytes) override {
    auto block = std::make_shared<Block>(bytes);
    const std::scoped_lock lock(mutex_);
    std::erase_if(blocks_, [](const auto& weak) { return weak.expired(); });
    blocks_.push_back(block);
    return {block->address(), block};
  }

  void copy_to_device(uint64_t to, const void* from, uint64_t bytes, Stream) override {
    if (bytes == 0) return;
    const auto block = block_holding(to, bytes);
    std::memmove(host_pointer(to), from, bytes);
  }

  void copy_to_host(void* to, uint64_t from, uint64_t bytes, Stream) override {
    if (bytes == 0) return;
    const auto block = block_holding(from, bytes);
    std::memmove(to, host_pointer(from), bytes);
  }

  void synchronize(Stream) override {}

  // The seconds that a GPU would take.
  double time(Stream, const std::function<void()>& work) override {
    // A profile that is being taken gets these launches too.
    Recording* outer = Recording::innermost;
    Recording recording(outer && outer->partial);
    work();
    double seconds = 0;
    for (LaunchTrace& trace : recording.launches) {
      seconds += predict(find_workload(trace), trace.gpu).seconds;
      if (outer) outer->launches.push_back(std::move(trace));
    }
    return seconds;
  }

  // Whoever holds the result keeps the blocks alive.
  std::vector<std::shared_ptr<Block>> live_blocks() {
    std::vector<std::shared_ptr<Block>> live;
    const std::scoped_lock lock(mutex_);
    for (const auto& weak : blocks_)
      if (auto block = weak.lock()) live.push_back(std::move(block));
    return live;
  }

  const Arch& arch;
  const EmulatorOptions options;

 private:
  std::shared_ptr<Block> block_holding(uint64_t address, uint64_t bytes) {
    for (auto& block : live_blocks()) {
      const uint64_t size = block->bytes().size();
      if (bytes <= size && address - block->address() <= size - bytes) return block;
    }
    fail("{} bytes at {:#x} are not inside one allocation of {}.", bytes, address, info_.name);
  }

  DeviceInfo info_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Block>> blocks_;
};

class EmulatedModule : public Module, public std::enable_shared_from_this<EmulatedModule> {
 public:
  EmulatedModule(std::shared_ptr<Emulator> owner, std::span<const uint8_t> binary)
      : device(std::move(owner)),
        file(binary.begin(), binary.end()),
        object(read_code_object(file)),
        image(object.image.size()) {
    if (object.arch != device->arch.name)
      fail(
          "this code object is for {}, and the device is {}. Compile for {}, or load it on emu:{}.",
          object.arch, device->info().name, device->arch.name, object.arch);
    std::ranges::copy(object.image, image.bytes().begin());
    for (const Relocation& relocation : object.relocations) {
      const uint64_t value = image.address() + relocation.value;
      std::memcpy(&image.bytes()[relocation.address], &value, sizeof value);
    }
  }

  std::vector<std::string> kernel_names() const override { return object.kernel_names(); }
  std::shared_ptr<Function> function(std::string_view name) override;

  const std::shared_ptr<Emulator> device;
  const std::vector<uint8_t> file;
  const CodeObject object;
  const Block image;

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Program>> programs_;
};

void fill_hidden_arguments(std::span<uint8_t> segment, const KernelMetadata& kernel,
                           const LaunchPlan& plan) {
  const Dim3 grid = plan.grid, block = plan.block;
  const uint32_t axes = grid.z * block.z > 1 ? 3 : grid.y * block.y > 1 ? 2 : 1;
  const std::pair<std::string_view, uint64_t> values[] = {
      {"hidden_block_count_x", grid.x},
      {"hidden_block_count_y", grid.y},
      {"hidden_block_count_z", grid.z},
      {"hidden_group_size_x", block.x},
      {"hidden_group_size_y", block.y},
      {"hidden_group_size_z", block.z},
      {"hidden_grid_dims", axes},
      {"hidden_dynamic_lds_size", plan.shared_bytes},
      {"hidden_shared_base", kLdsAperture >> 32},
      {"hidden_private_base", kScratchAperture >> 32},
  };
  for (const KernelParameter& parameter : kernel.parameters)
    for (const auto& [kind, value] : values)
      if (parameter.kind == kind)
        std::memcpy(segment.data() + parameter.offset, &value, std::min(parameter.size, 8U));
}

// hsa_kernel_dispatch_packet_t
struct Packet {
  uint16_t header = 2, axes = 3;
  std::array<uint16_t, 4> block{};
  std::array<uint32_t, 3> threads{};
  uint32_t scratch_bytes = 0, lds_bytes = 0;
  uint64_t descriptor = 0, arguments = 0, reserved = 0, signal = 0;
};
static_assert(sizeof(Packet) == 64);

class EmulatedFunction : public Function {
 public:
  EmulatedFunction(std::shared_ptr<EmulatedModule> module, const KernelMetadata& kernel,
                   std::shared_ptr<const Program> program)
      : module_(std::move(module)), kernel_(kernel), program_(std::move(program)) {}

  const std::string& name() const override { return kernel_.name; }
  int resident_clusters(const LaunchPlan&) override {
    return module_->device->info().compute_units;
  }

  void launch(const Launch& launch) override {
    const LaunchPlan& plan = launch.plan;
    Emulator& device = *module_->device;
    const std::vector<uint8_t> packed = pack_launch(module_->object, kernel_, plan);
    // Compilers round loads of arguments up to a power of two, and the runtime pads for that.
    const Block arguments((packed.size() + 63) / 64 * 64 + 64);
    std::ranges::copy(packed, arguments.bytes().begin());
    fill_hidden_arguments(arguments.bytes(), kernel_, plan);

    Dispatch dispatch{.program = *program_,
                      .options = device.options,
                      .kernel_name = kernel_.name,
                      .file = module_->file,
                      .image_address = module_->image.address(),
                      .grid = plan.grid,
                      .block = plan.block,
                      .workgroups = count_workgroups(plan.grid),
                      .lds_bytes = lds_bytes(plan),
                      .scratch_bytes = scratch_bytes(),
                      .arguments = arguments.bytes()};
    const Packet packet = make_packet(dispatch);
    dispatch.packet_address = reinterpret_cast<uint64_t>(&packet);

    AddressSpace& memory = dispatch.memory;
    for (const MemoryRange& range : launch.host_memory) memory.add(range);
    memory.add(arguments.range("the kernel's arguments", false));
    memory.add({dispatch.packet_address, sizeof packet, false, "the dispatch packet"});
    for (const Segment& segment : module_->object.segments)
      memory.add({dispatch.image_address + segment.address, segment.bytes, segment.writable,
                  "a segment of the code object"});
    const auto blocks = device.live_blocks();
    for (const auto& block : blocks) {
      const MemoryRange whole = block->range("a device allocation", true);
      const auto is_part = [&](const MemoryRange& given) { return spans_meet(given, whole); };
      if (std::ranges::none_of(launch.host_memory, is_part)) memory.add(whole);
    }

    EmulatorOptions& options = dispatch.options;
    if (!options.progress) options.progress = default_progress.load();
    if (!options.on_warnings) options.on_warnings = default_warnings.load();
    if (Recording* recording = Recording::innermost) {
      const Gpu gpu = find_gpu(program_->arch, device.info().compute_units);
      record_launch(dispatch, {kernel_, program_, gpu}, *recording);
    } else {
      InstructionCounts counts;
      run_dispatch(dispatch, counts);
    }
  }

 private:
  static uint64_t count_workgroups(Dim3 grid) {
    const uint64_t plane = uint64_t{grid.x} * grid.y;
    if (grid.z != 0 && plane > (uint64_t{1} << 62) / grid.z)
      fail("a grid of ({}, {}, {}) workgroups is too large to emulate.", grid.x, grid.y, grid.z);
    return plane * grid.z;
  }

  uint32_t lds_bytes(const LaunchPlan& plan) const {
    const Arch& arch = program_->arch;
    const uint64_t bytes = uint64_t{program_->descriptor.lds_bytes} + plan.shared_bytes;
    if (bytes > arch.lds_bytes)
      fail("kernel {} needs {} bytes of LDS; {} has {}.", in_quotes(kernel_.name), bytes, arch.name,
           arch.lds_bytes);
    return static_cast<uint32_t>(bytes);
  }

  uint32_t scratch_bytes() const {
    constexpr uint64_t kStack = 16 << 10, kMost = 128 << 10;
    const uint64_t bytes =
        program_->descriptor.scratch_bytes + (kernel_.dynamic_stack ? kStack : 0);
    if (bytes > kMost)
      fail("kernel {} needs {} bytes of scratch a lane; the emulator allows {}.",
           in_quotes(kernel_.name), bytes, kMost);
    return static_cast<uint32_t>((bytes + 3) / 4 * 4);
  }

  Packet make_packet(const Dispatch& dispatch) const {
    const Dim3 grid = dispatch.grid, block = dispatch.block;
    return {.block = {static_cast<uint16_t>(block.x), static_cast<uint16_t>(block.y),
                      static_cast<uint16_t>(block.z), 0},
            .threads = {grid.x * block.x, grid.y * block.y, grid.z * block.z},
            .scratch_bytes = dispatch.scratch_bytes,
            .lds_bytes = dispatch.lds_bytes,
            .descriptor = dispatch.image_address + kernel_.descriptor_address,
            .arguments = reinterpret_cast<uint64_t>(dispatch.arguments.data())};
  }

  std::shared_ptr<EmulatedModule> module_;
  const KernelMetadata& kernel_;
  std::shared_ptr<const Program> program_;
};

std::shared_ptr<Module> Emulator::load(std::span<const uint8_t> binary) {
  return std::make_shared<EmulatedModule>(shared_from_this(), binary);
}

std::shared_ptr<Function> EmulatedModule::function(std::string_view name) {
  const KernelMetadata& kernel = object.kernel(name);
  const std::scoped_lock lock(mutex_);
  auto& program = programs_[kernel.name];
  if (!program)
    program = std::make_shared<Program>(object, kernel, device->arch, read_lds_map(file));
  return std::make_shared<EmulatedFunction>(shared_from_this(), kernel, program);
}

}  // namespace
}  // namespace rocke::emu

namespace rocke {

std::string_view name(FaultKind kind) { return emu::kFaultNames[static_cast<size_t>(kind)]; }

std::set<FaultKind> fault_kinds(std::string_view spelling) {
  std::set<FaultKind> kinds;
  for (size_t i = 0; i < emu::kFaultNames.size(); ++i)
    if (spelling == "all" || spelling == emu::kFaultNames[i])
      kinds.insert(static_cast<FaultKind>(i));
  if (kinds.empty())
    fail("there is no kind of finding {}. The kinds are {}, and \"all\" stands for them all.",
         in_quotes(spelling),
         join(emu::kFaultNames, ", ", [](std::string_view kind) { return std::string(kind); }));
  return kinds;
}

std::string emulator_name(std::string_view spelling) {
  const emu::Arch& arch = emu::find_emulated_arch(spelling);
  const bool usual =
      emu::units_of_card(spelling).value_or(arch.compute_units) == arch.compute_units;
  return usual ? std::string(arch.name) : normalized(spelling);
}

std::shared_ptr<Device> open_emulator(std::string_view arch, const EmulatorOptions& options) {
  const emu::Arch& found = emu::find_emulated_arch(arch);
  if (options.exact && !found.has(emu::Trait::KnownRounding))
    fail("exact matrix arithmetic is known for gfx942 only, not {}. Leave `exact` off.",
         found.name);
  if (options.threads < 0)
    fail("the emulator cannot run on {} threads. Give 0 for one a core.", options.threads);
  if (options.compute_units < 0 || options.compute_units > kMostComputeUnits)
    fail("compute_units takes 1 to {}, but was given {}.", kMostComputeUnits,
         options.compute_units);
  EmulatorOptions settled = options;
  if (settled.compute_units == 0)
    settled.compute_units = emu::units_of_card(arch).value_or(found.compute_units);
  if (!settled.strict) settled.strict = emu::strict_by_default();
  return std::make_shared<emu::Emulator>(found, emulator_name(arch), std::move(settled));
}

std::vector<std::string> emulated_arches() {
  std::vector<std::string> names;
  for (const emu::Arch& arch : emu::arches()) names.emplace_back(arch.name);
  return names;
}

void set_default_progress(void (*callback)(const EmulatorProgress&)) {
  emu::default_progress = callback;
}

void set_default_warnings(void (*callback)(std::span<const KernelWarning>)) {
  emu::default_warnings = callback ? callback : emu::print_warnings;
}

}  // namespace rocke
