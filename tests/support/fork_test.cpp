#include "support/fork.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <latch>
#include <mutex>
#include <thread>

#include "rocke/rocke.h"

namespace rocke {
namespace {

// A child that hangs is ended by the alarm.
bool holds_in_a_child(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(Fork, WaitsForAThreadThatIsInTheEngine) {
  std::mutex mutex;
  std::latch inside(1);
  const std::jthread holder([&] {
    const DelayFork delay;
    const std::scoped_lock lock(mutex);
    inside.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const DelayFork nested;  // must not wait for the fork, which waits for this thread
  });
  inside.wait();
  EXPECT_TRUE(holds_in_a_child([&] {
    const DelayFork delay;
    return is_forked_child() && mutex.try_lock();
  }));
  EXPECT_FALSE(is_forked_child());
}

TEST(Fork, DoesNotWaitForAThreadThatAllowsIt) {
  std::latch inside(1), forked(1);
  const std::jthread waiter([&] {
    const DelayFork delay;
    const AllowFork allow;
    inside.count_down();
    forked.wait();
  });
  inside.wait();
  EXPECT_TRUE(holds_in_a_child([] { return true; }));
  forked.count_down();
}

TEST(Fork, FromInsideTheEngineDoesNotWaitForItself) {
  const DelayFork delay;
  EXPECT_TRUE(holds_in_a_child([] { return true; }));
}

bool compiles_through_the_c_abi() {
  rocke_kernel* kernel = nullptr;
  rocke_bytes* binary = nullptr;
  const bool compiled = rocke_kernel_from_spec("zero", "", "gfx942", &kernel) == ROCKE_OK &&
                        rocke_kernel_compile(kernel, "gfx942", &binary) == ROCKE_OK;
  rocke_bytes_free(binary);
  rocke_kernel_free(kernel);
  return compiled;
}

TEST(Fork, AChildCompilesWhileItsParentsThreadDoes) {
  const std::jthread compiler([](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_TRUE(compiles_through_the_c_abi()) << rocke_last_error();
  });
  for (int round = 0; round < 12; ++round)
    ASSERT_TRUE(holds_in_a_child(compiles_through_the_c_abi));
}

}  // namespace
}  // namespace rocke
