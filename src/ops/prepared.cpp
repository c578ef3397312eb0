// The part of executor.h that needs no compiler, which the bundle runtime shares.
#include <algorithm>

#include "ops/context.h"
#include "ops/executor.h"
#include "ops/footprint.h"
#include "ops/workspace.h"
#include "support/error.h"

namespace rocke {
namespace {

// Whether an index that both have names the same element of each.
bool is_alias(const Tensor& a, const Tensor& b) {
  if (a.address != b.address || a.dtype != b.dtype || a.shape.size() != b.shape.size())
    return false;
  for (size_t axis = 0; axis < a.shape.size(); ++axis)
    if (std::min(a.shape[axis], b.shape[axis]) > 1 && a.strides[axis] != b.strides[axis])
      return false;
  return true;
}

bool is_same_view(const Tensor& a, const Tensor& b) { return a.shape == b.shape && is_alias(a, b); }

Overlaps find_aliases(const Operation& operation, const std::vector<const Tensor*>& tensors) {
  Overlaps overlaps;
  for (size_t i = 0; i < tensors.size(); ++i) {
    // Tensors with no memory, for which kernels are only chosen, have only the low bits of an
    // address.
    if (!operation.ports[i].aliases || !tensors[i] || tensors[i]->address < 16) continue;
    for (size_t j = i; j-- > 0;) {
      if (!tensors[j] || !is_alias(*tensors[i], *tensors[j])) continue;
      overlaps.resize(tensors.size());
      overlaps[i] = {j, tensors[i]->shape == tensors[j]->shape};
      break;
    }
  }
  return overlaps;
}

// Its lowest address and the one after its highest. This is on the path of every call.
std::pair<uint64_t, uint64_t> ends_of(const Tensor& tensor) {
  const auto size = static_cast<uint64_t>(bytes(tensor.dtype));
  std::pair ends = {tensor.address, tensor.address + size};
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis)
    (tensor.strides[axis] < 0 ? ends.first : ends.second) +=
        (static_cast<uint64_t>(tensor.shape[axis]) - 1) * tensor.strides[axis] * size;
  return ends;
}

// The ends settle most pairs, with none of the allocations that a Footprint makes.
bool may_share_memory(const Tensor& a, const Tensor& b) {
  const auto [a_start, a_end] = ends_of(a);
  const auto [b_start, b_end] = ends_of(b);
  return a.gpu == b.gpu && a_start < b_end && b_start < a_end &&
         Footprint(a).may_overlap(Footprint(b));
}

template <class T>
void append(std::string& key, const T& value) {
  if constexpr (std::is_scalar_v<T>) {
    key.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else {
    append(key, value.size());
    key.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0]));
  }
}

}  // namespace

Overlaps find_overlaps(const Operation& operation, const Request& request) {
  if (request.overlaps) return *request.overlaps;
  const std::vector<const Tensor*>& tensors = request.tensors;
  if (!operation.orders_overlaps) return find_aliases(operation, tensors);
  std::vector<size_t> firsts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (size_t j = 0; tensors[i] && j < i; ++j) {
      if (!tensors[j] || !may_share_memory(*tensors[i], *tensors[j])) continue;
      while (firsts.size() < tensors.size()) firsts.push_back(firsts.size());
      const size_t kept = std::min(firsts[i], firsts[j]), gone = std::max(firsts[i], firsts[j]);
      std::ranges::replace(firsts, gone, kept);
    }
  }
  Overlaps overlaps(firsts.size());
  for (size_t i = 0; i < firsts.size(); ++i)
    if (firsts[i] != i) overlaps[i] = {firsts[i], is_same_view(*tensors[i], *tensors[firsts[i]])};
  return overlaps;
}

// All that a plan depends on, as bytes.
std::string plan_key(const Operation& operation, const Request& request, const Device& device) {
  std::string key;
  key.reserve(512);
  append(key, &device);
  append(key, request.config);
  append(key, request.codegen);
  for (const Tensor* tensor : request.tensors) {
    append(key, tensor ? static_cast<uint32_t>(tensor->address % 16) << 8 |
                             static_cast<uint32_t>(tensor->dtype)
                       : ~0U);
    if (!tensor) continue;
    append(key, tensor->shape);
    append(key, tensor->strides);
  }
  for (const std::optional<Option>& option : request.options) {
    append(key, static_cast<uint8_t>(option ? option->index() : 255));
    if (option) std::visit([&](const auto& value) { append(key, value); }, *option);
  }
  for (const std::optional<Overlap>& overlap : find_overlaps(operation, request))
    append(key, overlap ? 2 * overlap->port + overlap->same_view : SIZE_MAX);
  return key;
}

Call to_call(const Operation& operation, const Request& request) {
  Call call(operation);
  Overlaps overlaps = find_overlaps(operation, request);
  overlaps.resize(request.tensors.size());
  for (size_t i = 0; i < request.tensors.size(); ++i)
    if (const Tensor* tensor = request.tensors[i])
      call.set(operation.ports.at(i).name,
               {tensor->address, tensor->dtype, tensor->shape, tensor->strides, overlaps[i]});
  for (size_t i = 0; i < request.options.size(); ++i)
    if (const std::optional<Option>& value = request.options[i])
      call.set_option(operation.options.at(i).name, *value);
  return call;
}

Prepared::Prepared(Plan made, std::shared_ptr<Device> device,
                   std::vector<std::shared_ptr<Function>> functions)
    : plan(std::move(made)), device_(std::move(device)), functions_(std::move(functions)) {
  for (size_t i = 0; i < functions_.size(); ++i) {
    LaunchPlan& launch = plan.steps[i].launch;
    if (plan.steps[i].persistent)
      launch.grid.x =
          std::min(launch.grid.x, functions_[i]->resident_clusters(launch) * launch.cluster.x);
  }
}

void Prepared::check(std::span<const Tensor* const> tensors) const {
  const Operation& op = plan.call.operation();
  for (const size_t i : plan.made) {
    const TensorArg& wanted = plan.call[op.ports[i].name];
    const Tensor* given = tensors[i];
    bool fits = given && given->dtype == wanted.dtype && given->shape == wanted.shape &&
                (given->address % 16 == 0 || wanted.elements() == 0);
    for (int axis = 0; fits && axis < wanted.rank() && wanted.elements() > 0; ++axis)
      fits = wanted.size(axis) == 1 || given->strides[axis] == wanted.stride(axis);
    if (!fits)
      fail("{}: a new {} must be dense and start on 16 bytes. Pass it in.", op.name,
           op.ports[i].name);
  }
  // Workgroups run in no order, so what one writes no other may read.
  for (size_t i = 0; !op.orders_overlaps && i < tensors.size(); ++i) {
    for (size_t j = 0; plan.writes[i] && j < tensors.size(); ++j) {
      if (j == i || !tensors[j]) continue;
      if (op.ports[j].in_place && is_same_view(*tensors[i], *tensors[j])) continue;
      if (may_share_memory(*tensors[i], *tensors[j]))
        fail(
            "{0}: {1} shares memory with {2}, which would be overwritten while it is in use. Pass "
            "a copy of {2}.",
            op.name, op.ports[i].name, op.ports[j].name);
    }
  }
}

void Prepared::run(std::span<const Tensor* const> tensors, Stream stream,
                   const Tensor* workspace) const {
  const std::vector<Port>& ports = plan.call.operation().ports;
  ensure(tensors.size() == ports.size(), "a call has an entry for each port");
  check(tensors);
  if (plan.steps.empty()) return;
  OpContext context(*device_, stream);
  context.expect(tensors);
  std::vector<uint64_t> addresses(ports.size() + 1);
  for (size_t i = 0; i < ports.size(); ++i)
    if (tensors[i]) addresses[i] = context.bind(*tensors[i], plan.writes[i], ports[i].name).address;
  std::optional<Workspace> own;
  if (plan.workspace_bytes > 0 && workspace) {
    if (Footprint(*workspace).span() < plan.workspace_bytes || workspace->address % 16 != 0)
      fail("{}: the workspace must start on 16 bytes and have {}.", plan.call.operation().name,
           plan.workspace_bytes);
    addresses.back() = context.bind(*workspace, /*is_output=*/true, "the workspace").address;
  } else if (plan.workspace_bytes > 0) {
    addresses.back() = own.emplace(*device_, stream, plan.workspace_bytes).address();
  }
  for (size_t i = 0; i < functions_.size(); ++i)
    context.launch(*functions_[i], plan.steps[i].launch, addresses);
  context.finish();
}

}  // namespace rocke
