#include "runtime/gpu_device.h"

#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/text.h"

namespace rocke {

GpuDevice::Setup::Setup(const GpuDevice& device) : current_(device), driver_(device.driver_) {
  device.check(driver_.exchange_capture_mode(&mode_), "set the capture mode");
}

GpuDevice::Setup::~Setup() { driver_.exchange_capture_mode(&mode_); }

std::shared_ptr<void> GpuDevice::own(void* handle, std::function<void(void*)> release) const {
  const auto release_if_usable = [this, release = std::move(release)](void* held) {
    if (process_is_exiting()) return;  // the driver may be gone
    try {
      const Setup setup(*this);
      release(held);
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): a lost device holds nothing
    }
  };
  return {handle, release_if_usable};
}

Allocation GpuDevice::allocate(uint64_t bytes) {
  const Setup setup(*this);
  uint64_t address = 0;
  check(driver_.allocate(&address, std::max<uint64_t>(bytes, 1)),
        format("allocate {} bytes", bytes));
  return {address, own(nullptr, [this, address](void*) { driver_.release(address); })};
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
  std::array<std::shared_ptr<void>, 2> events;
  const auto& [start, stop] = events;
  {
    const Current current(*this);
    refuse_capture(stream, "measure time");
    for (std::shared_ptr<void>& event : events) {
      void* handle = nullptr;
      check(driver_.event_create(&handle, 0), "create an event");
      event = own(handle, driver_.event_destroy);
    }
    check(driver_.event_record(start.get(), stream.handle), "record an event");
  }
  work();  // under the caller's own current device
  const Current current(*this);
  check(driver_.event_record(stop.get(), stream.handle), "record an event");
  check(driver_.event_synchronize(stop.get()), "finish the timed work");
  float milliseconds = 0;
  check(driver_.event_elapsed(&milliseconds, start.get(), stop.get()), "read the events' times");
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

}  // namespace rocke
