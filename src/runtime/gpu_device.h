// The part of a Device that is the same on HIP and CUDA: memory, streams, events, module lifetime.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "runtime/device.h"
#include "runtime/driver.h"
#include "support/fork.h"

namespace rocke {

// open_gpu keeps every GpuDevice until the process ends, so others refer to it without owning it.
class GpuDevice : public Device {
 public:
  // Makes the device the thread's current one for as long as it lives.
  class Current {
   public:
    explicit Current(const GpuDevice& device)
        : device_(device), previous_((refuse_inherited_gpu(device.info_.name), device.enter())) {}
    ~Current() { device_.leave(previous_); }
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    const GpuDevice& device_;
    int previous_;
  };

  // As Current, and also allows calls that would otherwise spoil a graph capture under way.
  class Setup {
   public:
    explicit Setup(const GpuDevice& device);
    ~Setup();
    Setup(const Setup&) = delete;
    Setup& operator=(const Setup&) = delete;

   private:
    Current current_;
    const Driver& driver_;
    int mode_ = kCaptureModeRelaxed;
  };

  const DeviceInfo& info() const override { return info_; }
  Allocation allocate(uint64_t bytes) override;
  void copy_to_device(uint64_t to, const void* from, uint64_t bytes, Stream stream) override;
  void copy_to_host(void* to, uint64_t from, uint64_t bytes, Stream stream) override;
  void synchronize(Stream stream) override;
  double time(Stream stream, const std::function<void()>& work) override;

  bool is_capturing(Stream stream) const;
  // Owns something of the driver's, and calls `release` when the last copy of the result goes.
  std::shared_ptr<void> own(void* handle, std::function<void(void* handle)> release) const;

  void check(int result, std::string_view action) const {
    driver_.check(result, info_.name, action);
  }
  void check_launch(int result, std::string_view kernel) const;
  void* find_function(void* module, const std::string& name) const;

 protected:
  GpuDevice(const Driver& driver, DeviceInfo info) : driver_(driver), info_(std::move(info)) {}

  // Makes this device current, and returns what leave() needs to undo that.
  virtual int enter() const = 0;
  virtual void leave(int previous) const noexcept = 0;

 private:
  void refuse_capture(Stream stream, std::string_view action) const;

  const Driver& driver_;
  DeviceInfo info_;
};

}  // namespace rocke
