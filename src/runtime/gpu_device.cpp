#include "runtime/gpu_device.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

class GpuAllocation final : public Allocation {
 public:
  GpuAllocation(const GpuDevice& device, const Driver& driver, uint64_t address)
      : address_(address), memory_(device, [&driver, address] { driver.release(address); }) {}
  uint64_t address() const override { return address_; }

 private:
  uint64_t address_;
  GpuDevice::Resource memory_;
};

}  // namespace

GpuDevice::Setup::Setup(const GpuDevice& device) : current_(device), driver_(device.driver_) {
  device.check(driver_.exchange_capture_mode(&mode_), "set the capture mode");
}

GpuDevice::Setup::~Setup() { driver_.exchange_capture_mode(&mode_); }

GpuDevice::Resource::~Resource() {
  if (process_is_exiting()) return;  // the driver may be gone
  try {
    const Setup setup(device_);
    release_();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): a lost device holds nothing
  }
}

std::unique_ptr<Allocation> GpuDevice::allocate(uint64_t bytes) {
  const Setup setup(*this);
  uint64_t address = 0;
  check(driver_.allocate(&address, std::max<uint64_t>(bytes, 1)),
        format("allocate {} bytes", bytes));
  return std::make_unique<GpuAllocation>(*this, driver_, address);
}

void GpuDevice::copy_to_device(uint64_t to, const void* from, uint64_t bytes, Stream stream) {
  if (bytes == 0) return;
  const Current current(*this);
  refuse_capture(stream, "copy a host array");
  check(driver_.copy_to_device(to, from, bytes, stream.handle), "copy to the device");
  check(driver_.stream_synchronize(stream.handle), "finish the stream's work");
}

void GpuDevice::copy_to_host(void* to, uint64_t from, uint64_t bytes, Stream stream) {
  if (bytes == 0) return;
  const Current current(*this);
  refuse_capture(stream, "copy a host array");
  check(driver_.copy_to_host(to, from, bytes, stream.handle), "copy to the host");
  check(driver_.stream_synchronize(stream.handle), "finish the stream's work");
}

void GpuDevice::synchronize(Stream stream) {
  const Current current(*this);
  refuse_capture(stream, "wait");
  check(driver_.stream_synchronize(stream.handle), "finish the stream's work");
}

double GpuDevice::time(Stream stream, const std::function<void()>& work) {
  std::array<void*, 2> events{};
  const Resource owner(*this, [&] {
    for (void* event : events)
      if (event != nullptr) driver_.event_destroy(event);
  });
  {
    const Current current(*this);
    refuse_capture(stream, "measure time");
    for (void*& event : events) check(driver_.event_create(&event, 0), "create an event");
    check(driver_.event_record(events[0], stream.handle), "record an event");
  }
  work();  // under the caller's own current device
  const Current current(*this);
  check(driver_.event_record(events[1], stream.handle), "record an event");
  check(driver_.event_synchronize(events[1]), "finish the timed work");
  float milliseconds = 0;
  check(driver_.event_elapsed(&milliseconds, events[0], events[1]), "read the events' times");
  return milliseconds / 1e3;
}

void GpuDevice::check_launch(int result, std::string_view kernel) const {
  if (result != kDriverSuccess) check(result, format("launch kernel {}", in_quotes(kernel)));
}

void* GpuDevice::find_function(void* module, const std::string& name) const {
  const Setup setup(*this);
  void* function = nullptr;
  check(driver_.module_function(&function, module, name.c_str()),
        format("find kernel {} in its module", in_quotes(name)));
  return function;
}

bool GpuDevice::is_capturing(Stream stream) const {
  int status = kCaptureStatusNone;
  check(driver_.stream_is_capturing(stream.handle, &status), "use the stream");
  return status != kCaptureStatusNone;
}

// Waiting on a stream that is being captured would end the capture with an error.
void GpuDevice::refuse_capture(Stream stream, std::string_view action) const {
  if (is_capturing(stream))
    fail<DeviceError>("{}: cannot {} while the stream is captured. Capture only device tensors.",
                      info_.name, action);
}

int ResidencyCache::get(const LaunchPlan& plan, const std::function<int(const LaunchPlan&)>& ask) {
  const std::array key = {plan.block.x,   plan.block.y,   plan.block.z,     plan.cluster.x,
                          plan.cluster.y, plan.cluster.z, plan.shared_bytes};
  const std::scoped_lock lock(mutex_);
  if (const auto found = answers_.find(key); found != answers_.end()) return found->second;
  const int answer = ask({plan.cluster, plan.block, plan.cluster, plan.shared_bytes});
  return answers_[key] = answer;
}

}  // namespace rocke
