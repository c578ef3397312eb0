// A repeated call on plain PyTorch tensors, from Python's objects to the launch in one step.
//
// It takes only a call whose plan is cached and about which there is nothing to say. Any other it
// declines before anything has run, and rocke._invoke then plans, warns or refuses.
#include <dlpack/dlpack.h>

#include <array>
#include <map>

#include "ops/devices.h"
#include "ops/tensor.h"
#include "python/operation.h"
#include "python/tensor.h"
#include "support/error.h"

namespace rocke::python {
namespace {

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

class TorchCalls {
 public:
  TorchCalls(const nb::module_& torch, const DLPackExchangeAPI& exchange)
      : exchange_(exchange),
        torch_(torch),
        tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        grad_enabled_(torch.attr("is_grad_enabled")),
        forward_ad_(torch.attr("autograd").attr("forward_ad")),
        is_tracing_(torch.attr("_C").attr("_is_tracing")),
        count_modes_(torch.attr("_C").attr("_len_torch_dispatch_stack")),
        increment_version_(torch.attr("_C").attr("_increment_version")),
        open_device_(load_module("rocke.devices").attr("device")) {}

  bool run(Executor& executor, const nb::dict& arguments, nb::handle device_given,
           nb::handle config, nb::handle codegen) {
    const Operation& op = executor.operation();
    if (!nb::isinstance<nb::str>(codegen) || !(config.is_none() || nb::isinstance<nb::str>(config)))
      return false;
    std::vector<Tensor> views(op.ports.size());
    Request request{std::vector<const Tensor*>(op.ports.size())};
    std::vector<nb::handle> options(op.options.size());
    nb::handle first;
    DType first_type{};
    Place place{};
    std::optional<GpuId> gpu;
    for (const auto [name, value] : arguments) {
      if (value.is_none()) continue;
      const size_t port = find_entry(op.ports, name);
      if (port == op.ports.size()) {
        const size_t option = find_entry(op.options, name);
        if (option == op.options.size()) return false;
        options[option] = value;
        continue;
      }
      Place here{};
      if (!is_plain(value) || !view(value, views[port], here)) return false;
      if (first.is_valid() && here != place) return false;
      if (!first.is_valid()) {
        first = value;
        first_type = views[port].dtype;
        place = here;
        gpu = views[port].gpu;
      }
      request.tensors[port] = &views[port];
    }
    if (!first.is_valid() || is_observed()) return false;

    const std::shared_ptr<Device> device = device_for(gpu, device_given);
    if (!device) return false;
    request.options.resize(options.size());
    for (size_t i = 0; i < options.size(); ++i)
      if (options[i].is_valid()) request.options[i] = to_option(op.options[i], options[i]);
    if (!config.is_none()) request.config = nb::cast<std::string_view>(config);
    request.codegen = nb::cast<std::string_view>(codegen);
    const std::shared_ptr<const Prepared> prepared = executor.find(request, *device);
    if (!prepared) return false;

    const Plan& plan = prepared->plan;
    std::vector<nb::object> made;
    for (const size_t port : plan.made) {
      made.push_back(allocate(first, first_type, *plan.call.tensors[port], views[port]));
      if (!made.back().is_valid()) return false;
      request.tensors[port] = &views[port];
    }
    Tensor workspace;
    Scratch scratch;
    if (gpu && plan.workspace_bytes > 0) {
      scratch = allocate_scratch(place, plan.workspace_bytes);
      if (!scratch) return false;  // so that PyTorch raises its own OutOfMemoryError
      workspace = from_dlpack(&scratch->dl_tensor);
    }
    Stream stream;
    if (gpu && exchange_.current_work_stream(place.first, place.second, &stream.handle) != 0)
      throw nb::python_error();
    try {
      const ReleasedGil release;
      prepared->run(request.tensors, stream, scratch ? &workspace : nullptr);
    } catch (const ValueError&) {
      throw;  // a refusal comes before any write, and a fault may not
    } catch (const Error&) {
      mark_written(plan, arguments);
      throw;
    }
    mark_written(plan, arguments);
    for (size_t i = 0; i < made.size(); ++i)
      arguments[op.ports[plan.made[i]].name.c_str()] = made[i];
    return true;
  }

 private:
  using Place = std::pair<DLDeviceType, int32_t>;
  struct Release {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };
  using Scratch = std::unique_ptr<DLManagedTensorVersioned, Release>;

  bool is_plain(nb::handle array) const {
    if (!array.type().is(tensor_type_) && !array.type().is(parameter_type_)) return false;
    if (nb::getattr(array, requires_grad_).is(Py_True) && grad_enabled_().is(Py_True)) return false;
    return checked(PyObject_CallMethodNoArgs(array.ptr(), is_neg_.ptr())).is(Py_False);
  }

  // Whether PyTorch records its ops or carries tangents through them.
  bool is_observed() const {
    return nb::cast<int>(nb::getattr(forward_ad_, current_level_)) >= 0 ||
           checked(PyObject_CallNoArgs(is_tracing_.ptr())).is(Py_True) ||
           nb::cast<int>(checked(PyObject_CallNoArgs(count_modes_.ptr()))) > 0;
  }

  // By its version, autograd notices that a tensor which it saved has changed.
  void mark_written(const Plan& plan, const nb::dict& arguments) const {
    for (size_t port = 0; port < plan.writes.size(); ++port) {
      if (!plan.writes[port] || std::ranges::count(plan.made, port) > 0) continue;
      increment_version_(nb::make_tuple(arguments[plan.call.operation().ports[port].name.c_str()]));
    }
  }

  bool view(nb::handle array, Tensor& tensor, Place& place) const {
    DLTensor described{};
    if (exchange_.dltensor_from_py_object_no_sync(array.ptr(), &described) != 0) {
      PyErr_Clear();
      return false;
    }
    place = {described.device.device_type, described.device.device_id};
    try {
      tensor = from_dlpack(&described);
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  // Null if the tensors are on another GPU than the one given.
  std::shared_ptr<Device> device_for(std::optional<GpuId> gpu, nb::handle given) {
    const auto open = [&](nb::handle name) {
      return nb::cast<std::shared_ptr<Device>>(open_device_(name));
    };
    if (!gpu) return open(given);
    const std::pair key{gpu->kind, gpu->index};
    if (!gpus_.contains(key)) gpus_.emplace(key, open(nb::cast(device_name(*gpu))));
    const std::shared_ptr<Device>& theirs = gpus_.at(key);
    return given.is_none() || open(given) == theirs ? theirs : nullptr;
  }

  // From PyTorch's allocator, which knows its streams and graphs. Null if that fails.
  Scratch allocate_scratch(Place place, uint64_t bytes) const {
    auto size = static_cast<int64_t>(bytes);
    DLTensor prototype{
        .device = {place.first, place.second}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &size};
    DLManagedTensorVersioned* made = nullptr;
    const auto ignore = [](void*, const char*, const char*) {};
    return Scratch(exchange_.managed_tensor_allocator(&prototype, &made, nullptr, ignore) == 0
                       ? made
                       : nullptr);
  }

  // A result does not come from the exchange table: it would have foreign storage, which cannot be
  // resized and on which record_stream does nothing. Null if a mode of PyTorch's made something
  // other than a plain tensor.
  nb::object allocate(nb::handle like, DType like_type, const TensorArg& wanted, Tensor& tensor) {
    if (!dtypes_.contains(wanted.dtype))
      dtypes_.emplace(wanted.dtype, torch_.attr(std::string(numpy_name(wanted.dtype)).c_str()));
    const nb::object shape = as_tuple(wanted.shape), strides = as_tuple(wanted.strides);
    const std::array arguments = {like.ptr(), shape.ptr(), strides.ptr(),
                                  dtypes_.at(wanted.dtype).ptr()};
    PyObject* keywords = wanted.dtype == like_type ? nullptr : dtype_keyword_.ptr();
    nb::object array =
        checked(PyObject_VectorcallMethod(new_empty_.ptr(), arguments.data(), 3, keywords));
    Place place{};
    if (!array.type().is(tensor_type_) || !view(array, tensor, place)) return {};
    return array;
  }

  const DLPackExchangeAPI& exchange_;
  nb::object torch_, tensor_type_, parameter_type_, grad_enabled_;
  nb::object forward_ad_, is_tracing_, count_modes_, increment_version_, open_device_;
  nb::object requires_grad_ = interned("requires_grad");
  nb::object current_level_ = interned("_current_level");
  nb::object is_neg_ = interned("is_neg");
  nb::object new_empty_ = interned("new_empty_strided");
  nb::object dtype_keyword_ = nb::make_tuple(interned("dtype"));
  // The GIL guards these.
  std::map<std::pair<DeviceKind, int>, std::shared_ptr<Device>> gpus_;
  std::map<DType, nb::object> dtypes_;
};

// Never destroyed: by then the interpreter has gone.
TorchCalls* torch_calls = nullptr;

void bind_torch_part(nb::module_& m) {
  m.def(
      "enable_torch_fast_path",
      [](const nb::module_& torch, nb::handle table) {
        const DLPackExchangeAPI* exchange = exchange_table(table);
        if (exchange != nullptr && exchange->current_work_stream != nullptr &&
            exchange->managed_tensor_allocator != nullptr && torch_calls == nullptr)
          torch_calls = new TorchCalls(torch, *exchange);
      },
      "torch"_a, "table"_a,
      "Lets run_again take tensors, if that DLPack exchange table can be used.");
  m.def(
      "run_again",
      [](Executor& op, const nb::dict& arguments, nb::handle device, nb::handle config,
         nb::handle codegen) {
        return torch_calls != nullptr && torch_calls->run(op, arguments, device, config, codegen);
      },
      "op"_a, "arguments"_a, "device"_a.none(), "config"_a.none(), "codegen"_a.none(),
      "Runs a call like an earlier one and adds its results to `arguments`, or else gives False.");
}

const Part kTorchPart(2, bind_torch_part);

}  // namespace
}  // namespace rocke::python
