#include "support/fork.h"

#include <pthread.h>

#include <atomic>
#include <utility>

#include "support/error.h"

namespace rocke {
namespace {

// Threads in the engine share it, and one that forks owns it. With glibc's usual kind, threads
// whose calls overlap would keep a fork waiting for ever.
constexpr pthread_rwlock_t kOpenGate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t gate = kOpenGate;

thread_local int delays = 0;  // this thread's DelayForks

std::atomic<bool> gpu_is_open = false;
// Written only while a child has one thread.
bool forked = false, gpu_is_inherited = false;

// A driver or a signal handler that forks from inside the engine would wait for itself.
void before_fork() {
  if (delays == 0) pthread_rwlock_wrlock(&gate);
}

void after_fork_in_parent() {
  if (delays == 0) pthread_rwlock_unlock(&gate);
}

// The lock remembers its waiters and its owner's thread id, and the child has neither.
void after_fork_in_child() {
  gate = kOpenGate;
  if (delays > 0) pthread_rwlock_rdlock(&gate);
  forked = true;
  gpu_is_inherited = gpu_is_open;
}

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

DelayFork::DelayFork() noexcept {
  if (delays++ == 0) pthread_rwlock_rdlock(&gate);
}

DelayFork::~DelayFork() {
  if (--delays == 0) pthread_rwlock_unlock(&gate);
}

AllowFork::AllowFork() noexcept : depth_(std::exchange(delays, 0)) {
  if (depth_ > 0) pthread_rwlock_unlock(&gate);
}

AllowFork::~AllowFork() {
  if (depth_ > 0) pthread_rwlock_rdlock(&gate);
  delays = depth_;
}

void note_open_gpu() noexcept { gpu_is_open = true; }

void refuse_inherited_gpu(std::string_view device) {
  if (gpu_is_inherited)
    fail<DeviceError>(
        "cannot use {}: this process was forked from one that had opened a GPU, and a GPU's "
        "driver does not survive a fork. Start the process with multiprocessing's \"spawn\" "
        "method, or fork before the first use of a GPU. The emulator works here.",
        device);
}

bool is_forked_child() noexcept { return forked; }

}  // namespace rocke
