// A host tensor's copy on a GPU.
#pragma once

#include "ops/footprint.h"

namespace rocke {

// A range of host addresses, and the device memory for it once a tensor in it has been copied.
struct Mirror {
  uint64_t start, end;
  Allocation memory = {};
};

// The copy keeps the strides and the alignment, so it takes as much device memory as the tensor
// spans. Only pages that hold elements are transferred.
class DeviceCopy {
 public:
  // Copies `host` in. Tensors in one mirror share memory, as they do on the host.
  DeviceCopy(Device& device, Stream stream, const Tensor& host, Mirror* mirror = nullptr);

  const Tensor& tensor() const { return tensor_; }

  // Writes the elements back, and no byte between them.
  void copy_back(Device& device, Stream stream) const;

 private:
  Footprint footprint_;  // on the host
  Allocation memory_;
  uint64_t start_ = 0;  // on the device
  Tensor tensor_;
};

}  // namespace rocke
