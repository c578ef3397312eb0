// One interface to everything that runs kernels: HIP, the CUDA driver and the emulator.
// Every method may be called from any thread, and leaves the thread's current device as it was.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/launch.h"

namespace rocke {

enum class DeviceKind : uint8_t { Hip, Cuda, Emulator };

struct DeviceInfo {
  DeviceKind kind;
  int index = 0;
  std::string name;     // "hip:0", "cuda:0", "emu:gfx942"
  std::string arch;     // the target table's name
  std::string product;  // "NVIDIA H100 80GB HBM3"
  int compute_units = 0;
};

// A hipStream_t or CUstream. Null is the device's default stream.
struct Stream {
  void* handle = nullptr;
};

// Host memory that a launch may touch.
struct MemoryRange {
  uint64_t address = 0;  // of the lowest byte
  uint64_t bytes = 0;    // from there to the highest
  bool writable = true;
  std::string label;  // names it in a fault: "argument 2", "b"
  // With a shape, only the elements may be touched, and not the gaps between them.
  uint64_t element_bytes = 1;
  std::vector<int64_t> shape, strides;  // strides count elements, and may be zero or negative
};

struct Launch {
  LaunchPlan plan;
  Stream stream;
  // For a device that uses host memory in place. What it allocated itself needs no entry; of an
  // allocation that has entries, only those may be touched.
  std::vector<MemoryRange> host_memory;
};

// A kernel of a loaded module. It keeps its module and device alive.
class Function {
 public:
  virtual ~Function() = default;
  virtual const std::string& name() const = 0;
  // Checks the grid, block, LDS and arguments against the kernel and the device, then enqueues.
  virtual void launch(const Launch& launch) = 0;
  // How many clusters of this shape the device holds at once: the grid of a persistent kernel.
  virtual int resident_clusters(const LaunchPlan& plan) = 0;
};

class Module {
 public:
  virtual ~Module() = default;
  virtual std::vector<std::string> kernel_names() const = 0;
  // An unknown name is a ValueError that lists the module's kernels.
  virtual std::shared_ptr<Function> function(std::string_view name) = 0;
};

// Device memory, which is freed when the last copy of this goes.
struct Allocation {
  uint64_t address = 0;
  std::shared_ptr<void> owner;
};

class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceInfo& info() const = 0;
  // Whether kernels address host memory directly, so that host arrays need no copy.
  bool uses_host_memory() const { return info().kind == DeviceKind::Emulator; }

  // `binary` is an HSACO, or PTX text for a CUDA device. It is checked and copied.
  virtual std::shared_ptr<Module> load(std::span<const uint8_t> binary) = 0;

  // Aligned to 256 bytes.
  virtual Allocation allocate(uint64_t bytes) = 0;
  // Copies are ordered after the stream's earlier work, and are complete on return.
  virtual void copy_to_device(uint64_t to, const void* from, uint64_t bytes, Stream stream) = 0;
  virtual void copy_to_host(void* to, uint64_t from, uint64_t bytes, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;

  // Seconds that the device takes for what `work` enqueues on `stream`. A GPU measures them; the
  // emulator models them.
  virtual double time(Stream stream, const std::function<void()>& work) = 0;
};

}  // namespace rocke
