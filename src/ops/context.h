// Where one call of an op runs, and the caller's tensors as its kernels see them.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "ops/tensor.h"
#include "runtime/device.h"

namespace rocke {

enum class Access : uint8_t { Read, Write, ReadWrite };

class OpContext {
 public:
  OpContext(std::shared_ptr<Device> device, Stream stream);
  ~OpContext();
  OpContext(const OpContext&) = delete;
  OpContext& operator=(const OpContext&) = delete;

  Device& device() const;

  // Names all that will be bound, so that host tensors which overlap do so on a GPU too. An entry
  // may be null.
  void expect(std::span<const Tensor* const> tensors);
  // `tensor` where a kernel can reach it, with the same shape. A tensor of this GPU, or a host
  // tensor on the emulator, is used in place. A host tensor is copied to a GPU with its strides and
  // its alignment kept, so that it meets the same kernel there. `name` appears in errors: a tensor
  // on another GPU, or an output that is read-only or whose elements overlap each other.
  Tensor bind(const Tensor& tensor, Access access, std::string_view name);

  void launch(Function& function, LaunchPlan plan);
  // A step of a plan, with the addresses that relocate() takes.
  void launch(Function& function, const LaunchPlan& planned, std::span<const uint64_t> addresses);

  // Brings outputs that were copied back to the host, changing no byte outside their elements.
  // With no such output it does not wait for the device.
  void finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rocke
