// Tensors that other frameworks describe.
#pragma once

#include "ops/tensor.h"

namespace rocke {

// Of a DLTensor. A type or device that rocke does not have is a TypeError.
Tensor from_dlpack(const void* dltensor);

}  // namespace rocke
