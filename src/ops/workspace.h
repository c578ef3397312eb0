// Scratch memory for one call, where the caller gives none.
#pragma once

#include <memory>
#include <mutex>

#include "runtime/device.h"

namespace rocke {

// Calls on one stream run in order, so on a GPU they share one buffer. While this object lives no
// other thread's call is enqueued with it. A buffer that is outgrown is kept, because a captured
// graph may still use it; each is at least twice the last.
class Workspace {
 public:
  Workspace(const std::shared_ptr<Device>& device, Stream stream, uint64_t bytes);

  uint64_t address() const { return address_; }

 private:
  std::unique_lock<std::mutex> turn_;
  std::unique_ptr<Allocation> own_;
  uint64_t address_ = 0;
};

}  // namespace rocke
