#include "ops/workspace.h"

#include <algorithm>
#include <map>
#include <thread>

namespace rocke {
namespace {

struct Pool {
  std::mutex turn;
  std::vector<std::unique_ptr<Allocation>> buffers;
  uint64_t bytes = 0;  // of the last
};

// In both CUDA and HIP this handle means a stream of the calling thread's own.
constexpr uintptr_t kPerThreadStream = 2;

Pool& pool_of(const Device& device, Stream stream) {
  static std::mutex mutex;
  // Never destroyed: by then a driver may have been unloaded.
  static auto& pools = *new std::map<std::tuple<const Device*, void*, std::thread::id>, Pool>;
  const bool per_thread = reinterpret_cast<uintptr_t>(stream.handle) == kPerThreadStream;
  const std::scoped_lock lock(mutex);
  return pools[{&device, stream.handle,
                per_thread ? std::this_thread::get_id() : std::thread::id()}];
}

}  // namespace

Workspace::Workspace(const std::shared_ptr<Device>& device, Stream stream, uint64_t bytes) {
  // The emulator has finished when a launch returns, and checks exact bounds.
  if (device->uses_host_memory()) {
    own_ = device->allocate(bytes);
    address_ = own_->address();
    return;
  }
  Pool& pool = pool_of(*device, stream);
  turn_ = std::unique_lock(pool.turn);
  if (pool.bytes < bytes) {
    bytes = std::max(bytes, 2 * pool.bytes);
    pool.buffers.push_back(device->allocate(bytes));
    pool.bytes = bytes;
  }
  address_ = pool.buffers.back()->address();
}

}  // namespace rocke
