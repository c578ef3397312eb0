// rocke._native.Tensor: a view of an array, which keeps the array alive.
#pragma once

#include "ops/tensor.h"
#include "python/bindings.h"

namespace rocke::python {

struct PyTensor {
  Tensor tensor;
  nb::object owner;
};

// A stream as Python passes it: the handle as an integer.
inline Stream to_stream(uintptr_t handle) { return {reinterpret_cast<void*>(handle)}; }

}  // namespace rocke::python
