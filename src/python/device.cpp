
#include <algorithm>
#include <limits>
#include <map>

#include "ops/context.h"
#include "ops/device_copy.h"
#include "ops/devices.h"
#include "python/tensor.h"
#include "runtime/code_object.h"
#include "runtime/drivers.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::python {
namespace {

struct PyModule {
  std::shared_ptr<Device> device;
  std::shared_ptr<Module> module;
  std::shared_ptr<const std::vector<uint8_t>> binary;
};

struct PyKernel {
  std::shared_ptr<Device> device;
  std::shared_ptr<Function> function;
  std::shared_ptr<const std::vector<uint8_t>> binary;
};

// What depends on the caller's array framework is written in Python.
nb::object arrays(const char* function) { return load_module("rocke._arrays").attr(function); }

Stream stream_or_current(const Device& device, std::optional<uintptr_t> stream) {
  if (stream) return to_stream(*stream);
  return to_stream(nb::cast<uintptr_t>(arrays("current_stream")(device.info().name)));
}

uint32_t to_count(nb::handle value, std::string_view what) {
  if (!PyIndex_Check(value.ptr()))
    fail<TypeError>("{} takes integers, but was given {}.", what, nb::repr(value).c_str());
  const Py_ssize_t count = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (count < 0 || count > std::numeric_limits<uint32_t>::max())
    fail("{} takes sizes from 0 to 2**32 - 1, but was given {}.", what, nb::repr(value).c_str());
  return static_cast<uint32_t>(count);
}

Dim3 to_dim3(nb::handle value, std::string_view what) {
  if (!PySequence_Check(value.ptr())) return {to_count(value, what)};
  const size_t axes = nb::len(value);
  if (axes < 1 || axes > 3) fail("{} has 1 to 3 axes, but was given {}.", what, axes);
  const auto axis = [&](size_t i) { return i < axes ? to_count(value[i], what) : 1; };
  return {axis(0), axis(1), axis(2)};
}

KernelMetadata metadata_of(const PyKernel& kernel) {
  if (kernel.device->info().kind == DeviceKind::Cuda)
    fail<TypeError>("arguments by byte offset are for AMD code objects. Pass a list.");
  return read_code_object(*kernel.binary).kernel(kernel.function->name());
}

// The first byte and the end of each argument, as far as HIP gives it to the kernel.
std::vector<std::pair<uint32_t, uint32_t>> argument_ranges(const KernelMetadata& metadata) {
  std::vector<std::pair<uint32_t, uint32_t>> ranges;
  for (const KernelParameter& each : metadata.parameters)
    if (!each.hidden() && each.offset < metadata.delivered_bytes)
      ranges.emplace_back(each.offset, std::min(each.offset + each.size, metadata.delivered_bytes));
  return ranges;
}

// One buffer with each argument at its byte offset, and zeros between them.
std::vector<uint8_t> pack_at(const std::vector<uint32_t>& offsets,
                             const std::vector<Argument>& arguments,
                             const KernelMetadata& metadata) {
  const size_t bytes = metadata.kernarg_bytes;
  std::vector<uint8_t> buffer(bytes);
  std::map<uint64_t, uint64_t> ends;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const auto* pointer = std::get_if<Pointer>(&arguments[i]);
    const Scalar value = pointer ? Scalar::of(pointer->address) : std::get<Scalar>(arguments[i]);
    ends[offsets[i]] = uint64_t{offsets[i]} + value.bytes.size();
    for (size_t j = 0; j < value.bytes.size() && offsets[i] + j < bytes; ++j)
      buffer[offsets[i] + j] = value.bytes[j];
  }
  const auto overlap = std::ranges::adjacent_find(
      ends, [](const auto& one, const auto& next) { return one.second > next.first; });
  if (overlap != ends.end())
    fail("the arguments at bytes {} and {} overlap.", overlap->first, std::next(overlap)->first);
  const auto ranges = argument_ranges(metadata);
  for (const auto& given : ends) {
    const auto meets = [&](const auto& range) {
      return range.first < given.second && given.first < range.second;
    };
    if (std::ranges::none_of(ranges, meets))
      fail("kernel {} takes no argument at byte {}. Its arguments start at bytes [{}].",
           in_quotes(metadata.name), given.first,
           join(ranges, ", ", [](const auto& range) { return std::to_string(range.first); }));
  }
  return buffer;
}

void launch(const PyKernel& kernel, nb::handle grid, nb::handle block, nb::handle args,
            nb::handle shared_bytes, nb::handle cluster, std::optional<uintptr_t> stream,
            nb::handle indirect) {
  LaunchPlan plan{to_dim3(grid, "grid"), to_dim3(block, "block"), to_dim3(cluster, "cluster"),
                  to_count(shared_bytes, "shared_bytes")};
  const Stream queue = stream_or_current(*kernel.device, stream);
  const nb::object values = arrays("kernel_arguments")(args);  // keeps the arrays alive
  const bool packed = nb::isinstance<nb::dict>(args);
  std::vector<uint32_t> offsets;
  KernelMetadata metadata;
  if (packed) {
    metadata = metadata_of(kernel);
    for (const nb::handle key : args) offsets.push_back(to_count(key, "a byte offset in args"));
  }

  std::vector<std::pair<size_t, const Tensor*>> tensors;
  for (const nb::handle value : values) {
    if (nb::isinstance<nb::bytes>(value)) {
      const auto raw = nb::borrow<nb::bytes>(value);
      plan.arguments.emplace_back(Scalar{{raw.c_str(), raw.c_str() + raw.size()}});
      continue;
    }
    if (!value.is_none())
      tensors.emplace_back(plan.arguments.size(), &nb::cast<const PyTensor&>(value).tensor);
    plan.arguments.emplace_back(Pointer{});
  }

  const nb::object views = arrays("indirect_arrays")(indirect);
  std::vector<const Tensor*> reached;
  for (const nb::handle view : views) reached.push_back(&nb::cast<const PyTensor&>(view).tensor);

  const ReleasedGil release;
  OpContext context(*kernel.device, queue);
  std::vector<const Tensor*> all;
  for (const auto& entry : tensors) all.push_back(entry.second);
  context.expect(all);
  const auto bind = [&](const Tensor& tensor, const std::string& name) {
    return context.bind(tensor, tensor.writable && !Footprint(tensor).overlaps_itself(), name);
  };
  for (size_t i = 0; i < reached.size(); ++i) {
    const std::string name = format("indirect array {}", i);
    if (!reached[i]->gpu && !kernel.device->uses_host_memory())
      fail("{} is on the host, where {} cannot follow its address. Upload it first.", name,
           kernel.device->info().name);
    bind(*reached[i], name);
  }
  for (const auto& [index, tensor] : tensors) {
    const std::string name =
        packed ? format("the argument at byte {}", offsets[index]) : format("argument {}", index);
    plan.arguments[index] = Pointer{bind(*tensor, name).address};
  }
  if (packed)
    plan.arguments = unpack_arguments(metadata, pack_at(offsets, plan.arguments, metadata));
  context.launch(*kernel.function, std::move(plan));
  context.finish();
}

PyModule load(const std::shared_ptr<Device>& device, nb::handle binary) {
  if (!nb::isinstance<nb::str>(binary) && !PyObject_CheckBuffer(binary.ptr()))
    fail<TypeError>("load takes the bytes of an HSACO or PTX text, but was given a {}.",
                    nb::inst_name(binary).c_str());
  const nb::bytes raw(nb::isinstance<nb::str>(binary) ? binary.attr("encode")()
                                                      : nb::borrow(binary));
  const std::span contents(static_cast<const uint8_t*>(raw.data()), raw.size());
  const ReleasedGil release;
  return {device, device->load(contents),
          std::make_shared<std::vector<uint8_t>>(contents.begin(), contents.end())};
}

PyTensor upload(Device& device, nb::handle array) {
  auto source = nb::cast<PyTensor>(arrays("as_tensor")(array, "the array"));
  if (source.tensor.gpu) fail("the array is on {} already.", device_name(*source.tensor.gpu));
  if (device.uses_host_memory()) return source;
  auto* copy = new DeviceCopy(device, {}, source.tensor);
  return {copy->tensor(),
          nb::capsule(copy, [](void* held) noexcept { delete static_cast<DeviceCopy*>(held); })};
}

void bind_device(nb::module_& m) {
  nb::class_<Device>(m, "Device", "A GPU, or the emulator. Get one from rocke.device.")
      .def_prop_ro("name", [](const Device& self) { return self.info().name; })
      .def_prop_ro("arch", [](const Device& self) { return self.info().arch; })
      .def_prop_ro("product", [](const Device& self) { return self.info().product; })
      .def_prop_ro("compute_units", [](const Device& self) { return self.info().compute_units; })
      .def_prop_ro("emulated", &Device::uses_host_memory)
      .def("load", load, "binary"_a.none(),
           nb::sig("def load(self, binary: bytes | bytearray | memoryview | str) -> Module"),
           "Loads an HSACO from any compiler, or PTX text on a CUDA device.")
      .def("upload", upload, "array"_a,
           "A host array's copy on this GPU, which ops take in its place. The emulator makes no "
           "copy.")
      .def(
          "synchronize",
          [](Device& self, std::optional<uintptr_t> stream) {
            const Stream queue = stream_or_current(self, stream);
            const ReleasedGil release;
            const AllowFork allow;  // the stream may be waiting for another Python thread
            self.synchronize(queue);
          },
          "stream"_a = nb::none(), "Waits for the stream; by default, the framework's current one.")
      .def(
          "time",
          [](Device& self, const nb::typed<nb::callable, nb::object()>& work,
             std::optional<uintptr_t> stream) {
            const Stream queue = stream_or_current(self, stream);
            const ReleasedGil release;
            return self.time(queue, [&] {
              const AcquiredGil acquire;
              work();
            });
          },
          "work"_a, "stream"_a = nb::none(),
          "Seconds that the device takes for what work() enqueues. A GPU measures them. The "
          "emulator models them.")
      .def("__str__", [](const Device& self) { return self.info().name; })
      .def("__repr__",
           [](const Device& self) { return format("rocke.device('{}')", self.info().name); });
}

void bind_module(nb::module_& m) {
  nb::class_<PyKernel>(m, "Kernel", "A kernel of a loaded module.")
      .def_prop_ro("name", [](const PyKernel& self) { return self.function->name(); })
      .def_prop_ro(
          "argument_ranges",
          [](const PyKernel& self) { return argument_ranges(metadata_of(self)); },
          "The first byte and the end of each argument that an AMD kernel gets from a packed "
          "buffer.")
      .def(
          "launch", launch, "grid"_a, "block"_a, "args"_a = nb::tuple(), "shared_bytes"_a = 0,
          "cluster"_a = 1, "stream"_a = nb::none(), "indirect"_a = nb::tuple(),
          "Runs `grid` workgroups of `block` threads. An array in `args` is passed as its address, "
          "None as a null pointer, and a NumPy scalar or bytes by value. A dict of them by byte "
          "offset is one packed buffer, from which an AMD kernel gets what it declares. `indirect` "
          "lists the arrays whose addresses are inside a value or another array.");

  nb::class_<PyModule>(m, "Module", "Kernels loaded on one device, by name.")
      .def_prop_ro("kernel_names", [](const PyModule& self) { return self.module->kernel_names(); })
      .def("__contains__",
           [](const PyModule& self, std::string_view name) {
             return std::ranges::count(self.module->kernel_names(), name) > 0;
           })
      .def(
          "__getitem__",
          [](const PyModule& self, std::string_view name) {
            return PyKernel{self.device, self.module->function(name), self.binary};
          },
          WithoutGil());
}

void bind_device_part(nb::module_& m) {
  nb::set_leak_warnings(false);  // devices are cached until the process ends
  bind_module(m);
  bind_device(m);
  nb::class_<DriverStatus>(m, "DriverStatus")
      .def_ro("name", &DriverStatus::name)
      .def_ro("library", &DriverStatus::library)
      .def_ro("version", &DriverStatus::version)
      .def_ro("devices", &DriverStatus::devices)
      .def_ro("problem", &DriverStatus::problem)
      .def_ro("broken", &DriverStatus::broken);
  m.def("driver_statuses", [] { return std::vector{hip_status(), cuda_status()}; }, WithoutGil());
  m.def("add_hip_folder", [](const nb::bytes& folder) { add_hip_folder(folder.c_str()); });
  m.def("open_device", open_device, "name"_a, WithoutGil());
  m.def(
      "default_device",
      [] {
        const DefaultDevice chosen = default_device();
        return std::pair(chosen.device, chosen.for_want_of_gpu);
      },
      WithoutGil());
}

const Part kDevicePart(0, bind_device_part);

}  // namespace
}  // namespace rocke::python
