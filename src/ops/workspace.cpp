#include "ops/workspace.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "runtime/gpu_device.h"

namespace rocke {

struct Workspace::Pool {
  std::mutex turn;
  std::vector<Allocation> buffers;
  uint64_t bytes = 0;  // of the last
  uint64_t last_use = 0;
  std::atomic<bool> captured = false;
};

namespace {

using Pools =
    std::map<std::tuple<const Device*, void*, uint64_t>, std::shared_ptr<Workspace::Pool>>;

// In both CUDA and HIP this handle means a stream of the calling thread's own.
constexpr uintptr_t kPerThreadStream = 2;
constexpr int kMostIdlePools = 64;

// A thread's id goes to a later thread, perhaps while the first one's stream is still at work.
uint64_t thread_serial() {
  static std::atomic<uint64_t> last;
  thread_local const uint64_t serial = ++last;
  return serial;
}

// Freeing waits for the device, so work that still uses the buffers ends first.
void trim(Pools& pools, const Device& device) {
  std::vector<Pools::iterator> idle;
  for (auto each = pools.begin(); each != pools.end(); ++each)
    if (get<0>(each->first) == &device && each->second.use_count() == 1 && !each->second->captured)
      idle.push_back(each);
  if (std::ssize(idle) >= kMostIdlePools)
    pools.erase(std::ranges::min(idle, {}, [](auto each) { return each->second->last_use; }));
}

std::shared_ptr<Workspace::Pool> pool_of(const Device& device, Stream stream) {
  static std::mutex mutex;
  // Never destroyed: by then a driver may have been unloaded.
  static auto& pools = *new Pools;
  static uint64_t uses = 0;
  const bool per_thread = reinterpret_cast<uintptr_t>(stream.handle) == kPerThreadStream;
  const Pools::key_type key{&device, stream.handle, per_thread ? thread_serial() : 0};
  const std::scoped_lock lock(mutex);
  auto found = pools.find(key);
  if (found == pools.end()) {
    trim(pools, device);
    found = pools.emplace(key, std::make_shared<Workspace::Pool>()).first;
  }
  found->second->last_use = ++uses;
  return found->second;
}

}  // namespace

Workspace::Workspace(Device& device, Stream stream, uint64_t bytes) {
  // The emulator has finished when a launch returns, and checks exact bounds.
  if (device.uses_host_memory()) {
    memory_ = device.allocate(bytes);
    return;
  }
  pool_ = pool_of(device, stream);
  Pool& pool = *pool_;
  turn_ = std::unique_lock(pool.turn);
  if (stream.handle != nullptr && !pool.captured) {  // the default stream cannot be captured
    const auto& gpu = static_cast<const GpuDevice&>(device);
    const GpuDevice::Current current(gpu);
    pool.captured = gpu.is_capturing(stream);
  }
  if (pool.bytes < bytes) {
    bytes = std::max(bytes, 2 * pool.bytes);
    pool.buffers.push_back(device.allocate(bytes));
    pool.bytes = bytes;
  }
  memory_ = pool.buffers.back();
}

}  // namespace rocke
