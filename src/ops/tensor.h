// A view of the caller's memory.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/device.h"
#include "support/dtype.h"

namespace rocke {

struct GpuId {
  DeviceKind kind;
  int index;
  bool operator==(const GpuId&) const = default;
};

struct Tensor {
  uint64_t address = 0;  // of the element at index (0, 0, ...)
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // in elements; may be zero or negative
  std::optional<GpuId> gpu;      // where it lives; empty for host memory
  bool writable = true;
};

// Of a DLTensor. A type or device that rocke does not have is a TypeError.
Tensor from_dlpack(const void* dltensor);

}  // namespace rocke
