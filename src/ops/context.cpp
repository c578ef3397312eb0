#include "ops/context.h"

#include <algorithm>
#include <utility>

#include "dispatch/plan.h"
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

Mirror& OpContext::mirror_of(const Footprint& footprint) {
  const uint64_t start = footprint.start(), end = start + footprint.span();
  for (Mirror& mirror : mirrors_)
    if (mirror.start <= start && end <= mirror.end) return mirror;
  return mirrors_.emplace_back(Mirror{start, end});
}

void OpContext::expect(std::span<const Tensor* const> tensors) {
  if (device_.uses_host_memory()) return;
  std::vector<Mirror> ranges;
  for (const Tensor* tensor : tensors) {
    if (!tensor || tensor->gpu) continue;
    const Footprint footprint(*tensor);
    ranges.push_back({footprint.start(), footprint.start() + footprint.span()});
  }
  std::ranges::sort(ranges, {}, &Mirror::start);
  for (const Mirror& range : ranges) {
    if (mirrors_.empty() || range.start >= mirrors_.back().end) mirrors_.push_back(range);
    mirrors_.back().end = std::max(mirrors_.back().end, range.end);
  }
}

Tensor OpContext::bind(const Tensor& tensor, bool is_output, std::string_view name) {
  if (is_output) check_output(tensor, name);
  if (tensor.address % static_cast<uint64_t>(bytes(tensor.dtype)) != 0)
    fail("{} starts at {:#x}, in the middle of a {}-byte element. Pass a copy of it.", name,
         tensor.address, bytes(tensor.dtype));

  const DeviceInfo& info = device_.info();
  if (tensor.gpu) {
    if (*tensor.gpu == GpuId{info.kind, info.index}) return tensor;
    fail("{} is on {}, but the call runs on {}. Move it there, or leave out device=.", name,
         device_name(*tensor.gpu), info.name);
  }
  const Footprint footprint(tensor);
  if (device_.uses_host_memory()) {
    if (footprint.span() != 0)
      launch_.host_memory.push_back({footprint.start(), footprint.span(), is_output,
                                     std::string(name), static_cast<uint64_t>(bytes(tensor.dtype)),
                                     tensor.shape, tensor.strides});
    return tensor;
  }
  // Outputs are copied in too, so that an element which no kernel writes keeps its value.
  const DeviceCopy copy(device_, launch_.stream, tensor, &mirror_of(footprint));
  if (is_output) outputs_.push_back(copy);
  return copy.tensor();
}

void OpContext::launch(Function& function, LaunchPlan plan) {
  launch_.plan = std::move(plan);
  function.launch(launch_);
}

void OpContext::launch(Function& function, const LaunchPlan& planned,
                       std::span<const uint64_t> addresses) {
  // Each argument has memory of its own, which assigning to the last launch's uses again.
  thread_local Launch reused;
  reused.plan = planned;
  reused.stream = launch_.stream;
  reused.host_memory = launch_.host_memory;
  relocate(reused.plan, addresses);
  function.launch(reused);
}

void OpContext::finish() {
  for (const DeviceCopy& output : outputs_) output.copy_back(device_, launch_.stream);
}

}  // namespace rocke
