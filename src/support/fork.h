// Makes fork() safe while other threads use the engine.
//
// A child has only the thread that forked. Whatever another thread was in the middle of stays so
// for ever: a lock, a once-flag, a static being made, a table half changed, here or in LLVM. So a
// fork waits until no other thread is in the engine, and keeps them out until it is done. Each way
// in holds a DelayFork (capi::guarded, python::ReleasedGil), and no lock needs a handler.
#pragma once

#include <string_view>

namespace rocke {

// While one lives, another thread's fork waits. They nest. Make it before taking any lock.
class DelayFork {
 public:
  DelayFork() noexcept;
  ~DelayFork();
  DelayFork(const DelayFork&) = delete;
  DelayFork& operator=(const DelayFork&) = delete;
};

// Suspends this thread's DelayForks, around work that may never end or that calls the user's code.
// The thread must hold no lock that a child could want.
class AllowFork {
 public:
  AllowFork() noexcept;
  ~AllowFork();
  AllowFork(const AllowFork&) = delete;
  AllowFork& operator=(const AllowFork&) = delete;

 private:
  int depth_;
};

// A GPU's driver does not survive a fork: in the child, its calls fail or hang.
void note_open_gpu() noexcept;
// A DeviceError if an ancestor of this process had opened a GPU before it forked.
void refuse_inherited_gpu(std::string_view device);
// Whether this process was forked from one that had loaded rocke.
bool is_forked_child() noexcept;

}  // namespace rocke
