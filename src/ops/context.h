// Where one call of an op runs, and the caller's tensors as its kernels see them.
#pragma once

#include <span>
#include <string_view>

#include "ops/device_copy.h"

namespace rocke {

class OpContext {
 public:
  OpContext(Device& device, Stream stream) : device_(device), launch_{.stream = stream} {}

  // Names all that will be bound, so that host tensors which overlap do so on a GPU too. An entry
  // may be null.
  void expect(std::span<const Tensor* const> tensors);
  // `tensor` where a kernel can reach it, with the same shape. A tensor of this GPU, or a host
  // tensor on the emulator, is used in place. A host tensor is copied to a GPU with its strides and
  // its alignment kept, so that it meets the same kernel there. `name` appears in errors: a tensor
  // on another GPU, or an output that is read-only or whose elements overlap each other.
  Tensor bind(const Tensor& tensor, bool is_output, std::string_view name);

  void launch(Function& function, LaunchPlan plan);
  // A step of a plan, with the addresses that relocate() takes.
  void launch(Function& function, const LaunchPlan& planned, std::span<const uint64_t> addresses);

  // Brings outputs that were copied back to the host, changing no byte outside their elements.
  // With no such output it does not wait for the device.
  void finish();

 private:
  Mirror& mirror_of(const Footprint& footprint);

  Device& device_;
  Launch launch_;
  // Both drivers wait for running kernels before they free the memory of these.
  std::vector<Mirror> mirrors_;
  std::vector<DeviceCopy> outputs_;
};

}  // namespace rocke
