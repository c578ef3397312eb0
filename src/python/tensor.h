// rocke._native.Tensor: a view of an array, which keeps the array alive.
#pragma once

#include "ops/tensor.h"
#include "python/bindings.h"

struct DLPackExchangeAPI;

namespace rocke::python {

struct PyTensor {
  Tensor tensor;
  nb::object owner;
};

// DLPack's table of C functions, which skips the Python side of __dlpack__. Null if `capsule` holds
// none that can be used.
const DLPackExchangeAPI* exchange_table(nb::handle capsule);

using IntTuple = nb::typed<nb::tuple, int, nb::ellipsis>;
IntTuple as_tuple(const std::vector<int64_t>& values);

// A stream as Python passes it: the handle as an integer.
inline Stream to_stream(uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

}  // namespace rocke::python
