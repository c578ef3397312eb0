#include "ops/context.h"

#include <algorithm>
#include <utility>

#include "dispatch/plan.h"
#include "ops/device_copy.h"
#include "ops/devices.h"
#include "support/error.h"

namespace rocke {
namespace {

void check_output(const Tensor& tensor, std::string_view name) {
  if (!tensor.writable) fail("{} is read-only. Pass an array that can be written.", name);
  if (Footprint(tensor).overlaps_itself())
    fail("{} has shape ({}) and strides ({}), so its elements overlap. Pass a copy of it.", name,
         join(tensor.shape), join(tensor.strides));
}

}  // namespace

struct OpContext::State {
  struct Copy {
    DeviceCopy copy;
    bool is_output;
  };

  Mirror& mirror_of(const Footprint& footprint) {
    const uint64_t start = footprint.start(), end = start + footprint.span();
    for (Mirror& mirror : mirrors)
      if (mirror.start <= start && end <= mirror.end) return mirror;
    return mirrors.emplace_back(Mirror{start, end});
  }

  std::shared_ptr<Device> device;
  Launch launch;
  std::vector<Copy> copies;
  std::vector<Mirror> mirrors;
};

OpContext::OpContext(std::shared_ptr<Device> device, Stream stream)
    : state_(std::make_unique<State>(State{std::move(device), {.stream = stream}})) {}

// Both drivers wait for running kernels before they free the copies.
OpContext::~OpContext() = default;

Device& OpContext::device() const { return *state_->device; }

void OpContext::expect(std::span<const Tensor* const> tensors) {
  if (device().uses_host_memory()) return;
  std::vector<Mirror> ranges;
  for (const Tensor* tensor : tensors) {
    if (!tensor || tensor->gpu) continue;
    const Footprint footprint(*tensor);
    ranges.push_back({footprint.start(), footprint.start() + footprint.span()});
  }
  std::ranges::sort(ranges, {}, &Mirror::start);
  std::vector<Mirror>& mirrors = state_->mirrors;
  for (const Mirror& range : ranges) {
    if (mirrors.empty() || range.start >= mirrors.back().end) mirrors.push_back(range);
    mirrors.back().end = std::max(mirrors.back().end, range.end);
  }
}

Tensor OpContext::bind(const Tensor& tensor, Access access, std::string_view name) {
  const bool is_output = access != Access::Read;
  if (is_output) check_output(tensor, name);
  if (tensor.address % static_cast<uint64_t>(bytes(tensor.dtype)) != 0)
    fail("{} starts at {:#x}, in the middle of a {}-byte element. Pass a copy of it.", name,
         tensor.address, bytes(tensor.dtype));

  const DeviceInfo& info = device().info();
  if (tensor.gpu) {
    if (*tensor.gpu == GpuId{info.kind, info.index}) return tensor;
    fail("{} is on {}, but the call runs on {}. Move it there, or leave out device=.", name,
         device_name(*tensor.gpu), info.name);
  }
  const Footprint footprint(tensor);
  if (device().uses_host_memory()) {
    if (footprint.span() != 0)
      state_->launch.host_memory.push_back(
          {footprint.start(), footprint.span(), is_output, std::string(name),
           static_cast<uint64_t>(bytes(tensor.dtype)), tensor.shape, tensor.strides});
    return tensor;
  }
  // Outputs are copied in too, so that an element which no kernel writes keeps its value.
  DeviceCopy copy(device(), state_->launch.stream, tensor, &state_->mirror_of(footprint));
  state_->copies.push_back({std::move(copy), is_output});
  return state_->copies.back().copy.tensor();
}

void OpContext::launch(Function& function, LaunchPlan plan) {
  state_->launch.plan = std::move(plan);
  function.launch(state_->launch);
}

void OpContext::launch(Function& function, const LaunchPlan& planned,
                       std::span<const uint64_t> addresses) {
  // Each argument has memory of its own, which assigning to the last launch's uses again.
  thread_local Launch reused;
  reused.plan = planned;
  reused.stream = state_->launch.stream;
  reused.host_memory = state_->launch.host_memory;
  relocate(reused.plan, addresses);
  function.launch(reused);
}

void OpContext::finish() {
  for (const auto& [copy, is_output] : state_->copies)
    if (is_output) copy.copy_back(device(), state_->launch.stream);
}

}  // namespace rocke
