#include "python/tensor.h"

#include <dlpack/dlpack.h>

#include "ops/devices.h"
#include "ops/tensor.h"
#include "support/error.h"

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3, "rocke needs DLPack 1.3");

namespace rocke::python {
namespace {

Tensor view(const DLTensor& from) { return from_dlpack(&from); }

// The capsule is held and not consumed, so its own destructor releases the array.
PyTensor from_capsule(const nb::object& capsule) {
  const auto contents = [&](const char* name) {
    return PyCapsule_IsValid(capsule.ptr(), name) ? PyCapsule_GetPointer(capsule.ptr(), name)
                                                  : nullptr;
  };
  if (const auto* old = static_cast<DLManagedTensor*>(contents("dltensor")))
    return {view(old->dl_tensor), capsule};
  const auto* managed = static_cast<DLManagedTensorVersioned*>(contents("dltensor_versioned"));
  if (managed == nullptr || managed->version.major != DLPACK_MAJOR_VERSION)
    fail<TypeError>("its __dlpack__ did not return a DLPack 1 capsule");
  PyTensor result{view(managed->dl_tensor), capsule};
  // A result written to a copy would never reach the caller.
  result.tensor.writable =
      (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
  return result;
}

std::optional<PyTensor> from_exchange(const nb::object& array, nb::handle table) {
  const DLPackExchangeAPI* api = exchange_table(table);
  if (api == nullptr) return std::nullopt;
  DLTensor described{};
  if (api->dltensor_from_py_object_no_sync(array.ptr(), &described) != 0) throw nb::python_error();
  return PyTensor{view(described), array};
}

PyTensor from_host(nb::object owner, uint64_t address, std::string_view dtype,
                   std::vector<int64_t> shape, std::vector<int64_t> strides, bool writable) {
  Tensor tensor{address, parse_dtype(dtype), std::move(shape), std::move(strides), {}, writable};
  if (tensor.shape.size() != tensor.strides.size()) fail("it does not have a stride for each axis");
  const int64_t size = bytes(tensor.dtype);
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (tensor.shape[i] > 1 && tensor.strides[i] % size != 0)
      fail("its stride of {} bytes is not a whole number of {}-byte elements; pass a copy of it",
           tensor.strides[i], size);
    tensor.strides[i] /= size;
  }
  return {std::move(tensor), std::move(owner)};
}

std::optional<std::string> gpu_name(const PyTensor& self) {
  if (!self.tensor.gpu) return std::nullopt;
  return device_name(*self.tensor.gpu);
}

void bind_tensor_part(nb::module_& m) {
  nb::class_<PyTensor>(m, "Tensor", "A view of an array's memory, which keeps the array alive.")
      .def_static("from_host", from_host, "owner"_a, "address"_a, "dtype"_a, "shape"_a,
                  "stride_bytes"_a, "writable"_a)
      .def_static("from_capsule", from_capsule, "capsule"_a)
      .def_static("from_exchange", from_exchange, "array"_a, "table"_a)
      .def_prop_ro("address", [](const PyTensor& self) { return self.tensor.address; })
      .def_prop_ro("shape", [](const PyTensor& self) { return as_tuple(self.tensor.shape); })
      .def_prop_ro(
          "strides", [](const PyTensor& self) { return as_tuple(self.tensor.strides); },
          "In elements.")
      .def_prop_ro(
          "dtype", [](const PyTensor& self) { return name(self.tensor.dtype); },
          "The short name: 'f16', 'bf16', 'i32'.")
      .def_prop_ro("writable", [](const PyTensor& self) { return self.tensor.writable; })
      .def_prop_ro("gpu", gpu_name, "The name of the device that holds it; None for the host.")
      .def("__repr__", [](const PyTensor& self) {
        return format("<Tensor {}[{}] on {}>", name(self.tensor.dtype), join(self.tensor.shape),
                      gpu_name(self).value_or("the host"));
      });
  m.def(
      "dtype_names",
      [](std::string_view spelling) {
        const DType type = parse_dtype(spelling);
        return std::vector{name(type), numpy_name(type)};
      },
      "spelling"_a, "A type's short name and its NumPy name.");
}

const Part kTensorPart(0, bind_tensor_part);

}  // namespace

const DLPackExchangeAPI* exchange_table(nb::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  const bool usable = api->header.version.major == DLPACK_MAJOR_VERSION &&
                      api->dltensor_from_py_object_no_sync != nullptr;
  return usable ? api : nullptr;
}

IntTuple as_tuple(const std::vector<int64_t>& values) {
  auto tuple = nb::steal<IntTuple>(PyTuple_New(static_cast<Py_ssize_t>(values.size())));
  if (!tuple.is_valid()) throw nb::python_error();
  Py_ssize_t index = 0;
  for (const int64_t value : values)
    PyTuple_SetItem(tuple.ptr(), index++, nb::int_(value).release().ptr());
  return tuple;
}

}  // namespace rocke::python
