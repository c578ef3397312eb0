// Ops, on DLPack tensors and on raw pointers.
#include <algorithm>

#include "capi/runtime/handles.h"
#include "ops/devices.h"
#include "ops/tensor.h"

using namespace rocke;
using namespace rocke::capi;

struct rocke_plan {  // NOLINT(readability-identifier-naming)
  rocke_op op;       // keeps alive what the plan refers to
  std::shared_ptr<const Prepared> prepared;
  std::optional<GpuId> gpu;
  std::string problem;
  std::shared_ptr<Device> device;
  Request request;  // without its tensors
};

namespace {

using Tensors = std::vector<std::optional<Tensor>>;  // by port

std::vector<const Tensor*> pointers_to(const Tensors& tensors) {
  std::vector<const Tensor*> pointers;
  for (const std::optional<Tensor>& tensor : tensors)
    pointers.push_back(tensor ? &*tensor : nullptr);
  return pointers;
}

size_t free_port(const Call& call, const Tensors& tensors, const char* name) {
  const size_t port = call.port_index(text(name, "a tensor's name"));
  if (tensors[port]) fail("{}: {} is given twice.", call.operation().name, name);
  return port;
}

// A library op's configuration is one whole. A Python kernel's is a list of its parameters, in
// which the last word for each counts, so those that the caller leaves out keep the recipe's
// values.
std::string config_for(const recipe::Launcher& launcher, std::string_view given) {
  if (given.empty()) return launcher.config;
  if (launcher.config.empty() || !lang::program_of(*launcher.operation)) return std::string(given);
  return format("{} {}", launcher.config, given);
}

Request request_for(const rocke_op& op, const Tensors& tensors, const Call& call,
                    std::string_view config) {
  Request request{pointers_to(tensors), call.options, config_for(op.launcher, config)};
  op.launcher.complete(request.options);
  // A recipe's default gives way to the caller's configuration.
  const lang::Program* program = config.empty() ? nullptr : lang::program_of(call.operation());
  if (program) {
    const lang::Arguments chosen = lang::parse_arguments(*program, config);
    for (size_t i = 0; i < request.options.size(); ++i)
      if (chosen.contains(call.operation().options[i].name)) request.options[i] = call.options[i];
  }
  return request;
}

Overlaps stated_overlaps(const Call& call) {
  Overlaps overlaps;
  for (const std::optional<TensorArg>& tensor : call.tensors)
    overlaps.push_back(tensor ? tensor->overlap : std::nullopt);
  return overlaps == Overlaps(overlaps.size()) ? Overlaps() : overlaps;
}

// Tensors that overlap in another way than the problem said may need another kernel. But a kernel
// that expects no alias is right for one, and its workspace is the one that the caller was told of.
std::shared_ptr<const Prepared> prepared_for(const rocke_plan& plan,
                                             const std::vector<const Tensor*>& tensors) {
  const Operation& operation = *plan.op.launcher.operation;
  if (!operation.orders_overlaps && plan.request.overlaps == Overlaps()) return plan.prepared;
  Overlaps real = find_overlaps(operation, {tensors});
  if (real == plan.request.overlaps) return plan.prepared;
  Request request = plan.request;
  request.tensors = tensors;
  request.overlaps = std::move(real);
  return plan.op.prepare(request, plan.device);
}

std::shared_ptr<Device> home_of(const Tensors& tensors) {
  for (const std::optional<Tensor>& tensor : tensors)
    if (tensor && tensor->gpu) return device_named(device_name(*tensor->gpu));
  return device_named("");
}

}  // namespace

rocke_status rocke_op_from_bundle(const rocke_bundle* bundle, const char* name, rocke_op** op) {
  return create(op, [&] {
    const rocke_bundle& held = required(bundle, "bundle");
    const auto served =
        std::make_shared<BundledOp>(held.bundle, &required(name, "name"), upgrader_of(held));
    return rocke_op{served->launcher(), std::bind_front(&BundledOp::prepare, served)};
  });
}

void rocke_op_free(rocke_op* op) { delete op; }

rocke_status rocke_op_run(const rocke_op* op, const rocke_device* device,
                          const rocke_tensor* tensors, size_t count, const char* options,
                          void* stream) {
  return guarded([&] {
    const Operation& operation = *required(op, "op").launcher.operation;
    const Call call = parse_call(operation, text_or_empty(options));
    if (std::ranges::any_of(call.tensors, [](const auto& tensor) { return tensor.has_value(); }))
      fail("{}: the options name a tensor. Pass it among the tensors.", operation.name);
    Tensors given(operation.ports.size());
    for (const rocke_tensor& each : items(tensors, count, "tensors")) {
      const size_t port = free_port(call, given, each.name);
      try {
        given[port] = from_dlpack(&required(each.tensor, "its DLTensor"));
      } catch (const TypeError& error) {
        fail<TypeError>("{}: cannot use {}: {}", operation.name, each.name, error.what());
      } catch (const ValueError& error) {
        fail("{}: cannot use {}: {}", operation.name, each.name, error.what());
      }
    }
    const Request request = request_for(*op, given, call, "");
    const std::shared_ptr<const Prepared> prepared =
        op->prepare(request, device ? device->device : home_of(given));
    if (const Plan& plan = prepared->plan; !plan.made.empty()) {
      const std::string& label = operation.ports[plan.made[0]].name;
      fail("{}: {} is missing. Pass a tensor of {} with shape {}.", operation.name, label,
           numpy_name(plan.call[label].dtype), shape_text(plan.call[label].shape));
    }
    for (size_t port = 0; port < given.size(); ++port)
      if (const std::optional<Tensor>& tensor = given[port])
        check_fits(*tensor, operation.name, operation.ports[port].name);
    prepared->run(request.tensors, {stream});
  });
}

rocke_status rocke_plan_create(const rocke_op* op, const rocke_device* device, const char* problem,
                               const char* config, rocke_plan** plan) {
  return create(plan, [&] {
    const std::shared_ptr<Device>& owner = required(device, "device").device;
    const Operation& operation = *required(op, "op").launcher.operation;
    const Call call = parse_call(operation, text(problem, "problem"));
    Tensors tensors;
    for (const std::optional<TensorArg>& each : call.tensors)
      tensors.push_back(
          each ? std::optional(Tensor{each->address, each->dtype, each->shape, each->strides})
               : std::nullopt);
    Request request = request_for(*op, tensors, call, text_or_empty(config));
    request.overlaps = stated_overlaps(call);
    const std::shared_ptr<const Prepared> prepared = op->prepare(request, owner);
    request.tensors.clear();
    const std::string whole = to_string(prepared->plan.call);
    const GpuId gpu{owner->info().kind, owner->info().index};
    return rocke_plan{*op,
                      prepared,
                      owner->uses_host_memory() ? std::nullopt : std::optional(gpu),
                      whole.substr(std::min(operation.name.size() + 1, whole.size())),
                      owner,
                      std::move(request)};
  });
}

const char* rocke_plan_problem(const rocke_plan* plan) { return plan ? plan->problem.c_str() : ""; }
const char* rocke_plan_config(const rocke_plan* plan) {
  return plan ? plan->prepared->plan.config.c_str() : "";
}
size_t rocke_plan_workspace_size(const rocke_plan* plan) {
  return plan ? plan->prepared->plan.workspace_bytes : 0;
}

rocke_status rocke_plan_launch(const rocke_plan* plan, const rocke_pointer* pointers, size_t count,
                               void* workspace, size_t workspace_size, void* stream) {
  return guarded([&] {
    const Plan& planned = required(plan, "plan").prepared->plan;
    const Operation& op = planned.call.operation();
    Tensors tensors(op.ports.size());
    for (const rocke_pointer& each : items(pointers, count, "pointers")) {
      const size_t port = free_port(planned.call, tensors, each.name);
      const std::optional<TensorArg>& form = planned.call.tensors[port];
      if (!form) fail("{}: {} is not in the plan's problem.", op.name, each.name);
      const auto address = reinterpret_cast<uint64_t>(each.address);
      if (form->elements() > 0 && address == 0) fail("{}: {} is NULL.", op.name, each.name);
      if (form->elements() > 0 && address % 16 != form->address % 16)
        fail(
            "{0}: {1} is {2} bytes past a multiple of 16, but the plan is for {3}. Make one with "
            "+{2} after {1}'s shape.",
            op.name, each.name, address % 16, form->address % 16);
      const Tensor& tensor = tensors[port].emplace(
          Tensor{address, form->dtype, form->shape, form->strides, plan->gpu});
      check_fits(tensor, op.name, each.name);
    }
    for (size_t port = 0; port < tensors.size(); ++port)
      if (planned.call.tensors[port] && !tensors[port])
        fail("{}: the pointer for {} is missing.", op.name, op.ports[port].name);
    if (workspace == nullptr) workspace_size = 0;
    if (workspace_size < planned.workspace_bytes)
      fail("{}: the workspace has {} bytes, and the plan needs {}.", op.name, workspace_size,
           planned.workspace_bytes);
    const Tensor scratch{reinterpret_cast<uint64_t>(workspace),
                         DType::U8,
                         {static_cast<int64_t>(planned.workspace_bytes)},
                         {1},
                         plan->gpu};
    check_fits(scratch, op.name, "the workspace");
    const std::vector<const Tensor*> given = pointers_to(tensors);
    prepared_for(*plan, given)->run(given, {stream}, &scratch);
  });
}

void rocke_plan_free(rocke_plan* plan) { delete plan; }
