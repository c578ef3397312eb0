// Scratch memory for one call, where the caller gives none.
#pragma once

#include <memory>
#include <mutex>

#include "runtime/device.h"

namespace rocke {

// Calls on one stream run in order, so on a GPU they share one buffer. While this object lives no
// other thread's call is enqueued with it. A buffer that is outgrown is kept, because a captured
// graph may still use it; each is at least twice the last. No driver says when a stream has gone,
// so past a limit, the buffers of the streams used longest ago are freed, unless a graph has them.
class Workspace {
 public:
  Workspace(Device& device, Stream stream, uint64_t bytes);

  uint64_t address() const { return memory_.address; }

  struct Pool;

 private:
  std::shared_ptr<Pool> pool_;
  std::unique_lock<std::mutex> turn_;
  Allocation memory_;
};

}  // namespace rocke
