#include "runtime/launch_checks.h"

#include <algorithm>
#include <array>
#include <limits>

#include "support/error.h"
#include "support/text.h"
#include "target/instruction_set.h"
#include "target/target.h"

namespace rocke {
namespace {

constexpr uint32_t kMaxUint32 = std::numeric_limits<uint32_t>::max();
constexpr std::string_view kAxisNames = "xyz";

std::array<uint64_t, 3> axes(const Dim3& size) { return {size.x, size.y, size.z}; }
std::string show(const Dim3& size) { return format("({}, {}, {})", size.x, size.y, size.z); }
bool has_zero(const Dim3& size) { return size.x == 0 || size.y == 0 || size.z == 0; }

// Saturates, so that a huge size cannot wrap to a small one.
uint64_t volume(const Dim3& size) {
  return std::min<uint64_t>(uint64_t{size.x} * size.y, kMaxUint32) * size.z;
}

std::string describe(size_t index, std::string_view parameter) {
  if (parameter.empty()) return format("argument {}", index);
  return format("argument {} ({})", index, in_quotes(parameter));
}

// A dispatch packet holds the grid in threads, in 32 bits an axis.
void check_threads_per_axis(std::string_view kernel, const LaunchPlan& plan) {
  const auto grid = axes(plan.grid), block = axes(plan.block);
  for (size_t axis = 0; axis < grid.size(); ++axis)
    if (grid[axis] * block[axis] > kMaxUint32)
      fail(
          "kernel {}: {} workgroups of {} threads on axis {} make {} threads; AMD GPUs allow {}. "
          "Spread the grid over more axes or launches.",
          in_quotes(kernel), grid[axis], block[axis], kAxisNames[axis], grid[axis] * block[axis],
          kMaxUint32);
}

void pack_argument(const KernelMetadata& kernel, size_t index, const KernelParameter& parameter,
                   const Argument& argument, uint8_t* segment) {
  if (std::holds_alternative<TensorMap>(argument))
    fail<TypeError>("kernel {}: {} is a tensor map, which AMD GPUs do not have.",
                    in_quotes(kernel.name), describe(index, parameter.name));
  check_argument_size(kernel.name, index, parameter.name, argument, parameter.size);
  if (const auto* pointer = std::get_if<Pointer>(&argument)) {
    if (parameter.kind == "by_value")
      fail<TypeError>("kernel {}: {} is a value of {} bytes, but was given a pointer.",
                      in_quotes(kernel.name), describe(index, parameter.name), parameter.size);
    std::memcpy(segment + parameter.offset, &pointer->address, sizeof(pointer->address));
  } else {
    std::ranges::copy(std::get<Scalar>(argument).bytes, segment + parameter.offset);
  }
}

}  // namespace

void check_geometry(std::string_view kernel, const LaunchPlan& plan, const LaunchLimits& limits) {
  if (has_zero(plan.grid) || has_zero(plan.block) || has_zero(plan.cluster))
    fail("kernel {}: grid {}, block {}, cluster {}: no axis may be zero. Skip an empty launch.",
         in_quotes(kernel), show(plan.grid), show(plan.block), show(plan.cluster));
  if (volume(plan.block) > limits.block_size)
    fail("kernel {}: block {} has {} threads; this kernel allows {}.", in_quotes(kernel),
         show(plan.block), volume(plan.block), limits.block_size);
  if (volume(plan.cluster) > limits.cluster_size)
    fail("kernel {}: cluster {} has {} workgroups; this device allows {}.", in_quotes(kernel),
         show(plan.cluster), volume(plan.cluster), limits.cluster_size);
  const auto grid = axes(plan.grid), cluster = axes(plan.cluster), most = axes(limits.grid);
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    if (grid[axis] > most[axis])
      fail("kernel {}: grid {} has {} workgroups on axis {}; this device allows {}. {}",
           in_quotes(kernel), show(plan.grid), grid[axis], kAxisNames[axis], most[axis],
           most[axis] < most[0] ? "Put the longest axis first." : "Split the launch.");
    if (grid[axis] % cluster[axis] != 0)
      fail("kernel {}: grid {} is not a whole number of clusters of {}.", in_quotes(kernel),
           show(plan.grid), show(plan.cluster));
  }
  if (uint64_t{limits.static_lds_bytes} + plan.shared_bytes > limits.lds_bytes)
    fail("kernel {}: {} bytes of static LDS and shared_bytes={} exceed the device's {} bytes.",
         in_quotes(kernel), limits.static_lds_bytes, plan.shared_bytes, limits.lds_bytes);
}

void check_argument_count(std::string_view kernel, size_t given, size_t taken) {
  if (given != taken)
    fail<TypeError>("kernel {} takes {} arguments, but was given {}.", in_quotes(kernel), taken,
                    given);
}

void check_argument_size(std::string_view kernel, size_t index, std::string_view parameter,
                         const Argument& argument, size_t taken_bytes) {
  std::string_view kind = "pointer";
  size_t bytes = sizeof(Pointer::address);
  if (const auto* scalar = std::get_if<Scalar>(&argument)) {
    kind = "value";
    bytes = scalar->bytes.size();
  } else if (std::holds_alternative<TensorMap>(argument)) {
    kind = "tensor map";
    bytes = kTensorMapBytes;
  }
  if (bytes != taken_bytes)
    fail<TypeError>("kernel {}: {} takes {} bytes, but was given a {} of {} bytes.",
                    in_quotes(kernel), describe(index, parameter), taken_bytes, kind, bytes);
}

LaunchLimits launch_limits(const CodeObject& object, const KernelMetadata& kernel) {
  constexpr uint32_t kUsualLdsBytes = 64 << 10;
  // A kernel reads its index as a signed number.
  constexpr uint32_t kLongest = std::numeric_limits<int32_t>::max();
  const InstructionSet* isa = find_instruction_set(object.arch);
  const uint32_t tallest = isa && isa->ids_in_ttmp ? 1 << 16 : kLongest;
  LaunchLimits limits{.block_size = kMaxBlockSize,
                      .static_lds_bytes = kernel.lds_bytes,
                      .lds_bytes = kUsualLdsBytes,
                      .grid = {kLongest, tallest, tallest}};
  if (kernel.max_block_size != 0)
    limits.block_size = std::min(limits.block_size, kernel.max_block_size);
  for (const Target& row : targets())
    if (row.name == object.arch) limits.lds_bytes = static_cast<uint32_t>(row.lds_bytes);
  return limits;
}

std::vector<uint8_t> pack_launch(const CodeObject& object, const KernelMetadata& kernel,
                                 const LaunchPlan& plan) {
  check_geometry(kernel.name, plan, launch_limits(object, kernel));
  check_threads_per_axis(kernel.name, plan);

  const auto hidden = std::ranges::count_if(kernel.parameters, &KernelParameter::hidden);
  check_argument_count(kernel.name, plan.arguments.size(),
                       kernel.parameters.size() - static_cast<size_t>(hidden));
  std::vector<uint8_t> segment(kernel.kernarg_bytes);
  size_t index = 0;
  for (const KernelParameter& parameter : kernel.parameters) {
    if (parameter.hidden()) continue;
    pack_argument(kernel, index, parameter, plan.arguments[index], segment.data());
    const uint32_t end = parameter.offset + parameter.size;
    for (uint32_t at = std::max(parameter.offset, kernel.delivered_bytes); at < end; ++at)
      if (segment[at] != 0)
        fail("kernel {}: {} lies past the {} bytes that its metadata lets HIP deliver. Pass zero.",
             in_quotes(kernel.name), describe(index, parameter.name), kernel.delivered_bytes);
    ++index;
  }
  return segment;
}

std::vector<Argument> unpack_arguments(const KernelMetadata& kernel,
                                       std::span<const uint8_t> buffer) {
  std::vector<uint8_t> segment(kernel.kernarg_bytes);
  std::copy_n(buffer.begin(), std::min<size_t>(buffer.size(), kernel.delivered_bytes),
              segment.begin());
  std::vector<Argument> arguments;
  for (const KernelParameter& parameter : kernel.parameters) {
    const auto first = segment.begin() + parameter.offset;
    if (!parameter.hidden()) arguments.emplace_back(Scalar{{first, first + parameter.size}});
  }
  return arguments;
}

}  // namespace rocke
