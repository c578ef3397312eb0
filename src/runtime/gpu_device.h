// The part of a Device that is the same on HIP and CUDA: memory, streams, events, module lifetime.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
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

  // Owns something of the driver's.
  class Resource {
   public:
    Resource(const GpuDevice& device, std::function<void()> release)
        : device_(device), release_(std::move(release)) {}
    ~Resource();
    Resource(const Resource&) = delete;
    Resource& operator=(const Resource&) = delete;

   private:
    const GpuDevice& device_;
    std::function<void()> release_;
  };

  const DeviceInfo& info() const override { return info_; }
  std::unique_ptr<Allocation> allocate(uint64_t bytes) override;
  void copy_to_device(uint64_t to, const void* from, uint64_t bytes, Stream stream) override;
  void copy_to_host(void* to, uint64_t from, uint64_t bytes, Stream stream) override;
  void synchronize(Stream stream) override;
  double time(Stream stream, const std::function<void()>& work) override;

  bool is_capturing(Stream stream) const;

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

// Remembers answers to Function::resident_clusters, which an op asks on every call.
class ResidencyCache {
 public:
  // `ask` gets the plan's block, cluster and LDS, with a grid of one cluster.
  int get(const LaunchPlan& plan, const std::function<int(const LaunchPlan&)>& ask);

 private:
  std::mutex mutex_;
  std::map<std::array<uint32_t, 7>, int> answers_;
};

}  // namespace rocke
