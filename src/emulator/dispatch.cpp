#include "emulator/dispatch.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "emulator/workgroup.h"
#include "support/fork.h"

namespace rocke::emu {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kReportInterval = std::chrono::milliseconds(100);
// Instructions between two looks at the clock, the budget and the other threads.
constexpr uint64_t kSlice = 20'000;
// For the registers, LDS and shadows of all workgroups in progress.
constexpr uint64_t kStateBytes = 384 << 20;
// Slices of polling, with no workgroup ending, that a launch is given once one has been cut short.
constexpr uint64_t kLongestPoll = 5'000;

class Scheduler {
 public:
  Scheduler(const Dispatch& dispatch, InstructionCounts& counts)
      : dispatch_(dispatch), counts_(counts) {
    const EmulatorOptions& options = dispatch.options;
    const uint64_t room = std::max<uint64_t>(kStateBytes / Workgroup::state_bytes(dispatch), 1);
    const uint64_t cores = options.seed ? 1 : std::max(std::thread::hardware_concurrency(), 1U);
    threads_ = std::min({options.threads > 0 ? options.threads : cores, dispatch.workgroups, room});
    resident_limit_ = room / threads_;
    if (options.sanitize) shadow_ = std::make_unique<GlobalShadow>(threads_ > 1);
    if (options.seed) {
      Random random{*options.seed};
      start_ = random.below(dispatch.workgroups);
      do {
        stride_ = 1 + random.below(dispatch.workgroups);
      } while (std::gcd(stride_, dispatch.workgroups) != 1);
    }
  }

  void run() {
    {
      std::vector<std::jthread> helpers;
      try {
        while (helpers.size() + 1 < threads_) helpers.emplace_back([this] { work(false); });
      } catch (const std::system_error&) {
        threads_ = helpers.size() + 1;  // the system has no more to give
      }
      work(true);
      std::unique_lock lock(mutex_);
      while (!idle_.wait_for(lock, kReportInterval, [&] { return finished_ == threads_; })) {
        lock.unlock();
        guarded([&] { report(false); });
        lock.lock();
      }
    }
    if (reported_) guarded([&] { report(true); });
    guarded([&] {
      const std::vector<KernelWarning> warnings = log_.warnings(dispatch_);
      if (!warnings.empty()) dispatch_.options.on_warnings(warnings);
    });
    if (error_) std::rethrow_exception(error_);
    counts_.total = instructions_;
    counts_.polled = polled_;
    counts_.cut_short = cut_short_ || stop_;
  }

 private:
  // The first error stops every thread.
  void guarded(const std::function<void()>& action) {
    try {
      action();
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      if (!error_) error_ = std::current_exception();
      stop_ = true;
    }
  }

  void work(bool reports) {
    WarningLog log;
    guarded([&] { run_workgroups(reports, log); });
    guarded([&] {
      const std::scoped_lock lock(mutex_);
      log_.merge(log);
    });
    const std::scoped_lock lock(mutex_);
    ++finished_;
    idle_.notify_all();
  }

  bool start_next(Workgroup& group) {
    const uint64_t turn = started_++;
    if (turn >= dispatch_.workgroups) return false;
    const auto shuffled = static_cast<__uint128_t>(turn) * stride_ + start_;
    group.start(static_cast<uint64_t>(shuffled % dispatch_.workgroups));
    return true;
  }

  // A thread runs one workgroup at a time. It takes on another only while all that it has are
  // polling memory, since they may be waiting for one that has not started.
  void run_workgroups(bool reports, WarningLog& log) {
    const DefaultFloatEnvironment environment;
    std::vector<std::unique_ptr<Workgroup>> resident;
    std::set<const Workgroup*> polling;  // a long poll shows only in some of its slices
    bool all_polling = true;
    do {
      const DelayFork delay;
      if (all_polling && resident.size() < resident_limit_ && started_ < dispatch_.workgroups) {
        auto group = std::make_unique<Workgroup>(dispatch_, shadow_.get(), &log);
        if (start_next(*group)) resident.push_back(std::move(group));
      }
      if (all_polling) polling.clear();
      for (auto& group : resident) {
        const Workgroup::Slice slice = run_slice(*group);
        if (slice.polling) polling.insert(group.get());
        if (slice.ended) polling.erase(group.get());
        if (slice.ended) ++done_;
        if (slice.ended && !start_next(*group)) group.reset();
        if (stop_) return;
        if (reports && Clock::now() >= next_report_) report(false);
      }
      std::erase(resident, nullptr);
      all_polling = polling.size() == resident.size();
    } while (!resident.empty());
  }

  Workgroup::Slice run_slice(Workgroup& group) {
    const uint64_t budget = dispatch_.options.max_instructions;
    Workgroup::Slice slice = group.run(budget > 0 ? std::min(kSlice, budget) : kSlice);
    const uint64_t total = instructions_ += slice.instructions;
    if (!counts_.by_workgroup.empty()) counts_.by_workgroup[group.number()] += slice.instructions;
    if (slice.polling && !slice.ended) polled_ = true;
    if (budget > 0 && total > budget) {
      group.give_up(format("the launch did not end within its budget of {} instructions", budget),
                    "launch");
      stop_ = true;
    } else if (cut_short_ && slice.polling && !slice.ended && ++polls_ > kLongestPoll) {
      group.give_up("keeps polling memory, perhaps for a workgroup that a warning ended",
                    "workgroup");
      slice.ended = true;
    } else if (cut_short_ && slice.ended) {
      polls_ = 0;
    }
    if (slice.cut_short) cut_short_ = true;
    return slice;
  }

  void report(bool finished) {
    next_report_ = Clock::now() + kReportInterval;
    const ProgressCallback& progress = dispatch_.options.progress;
    if (!progress) return;
    reported_ = true;
    const std::chrono::duration<double> elapsed = Clock::now() - began_;
    progress({dispatch_.kernel_name, done_, dispatch_.workgroups, instructions_, elapsed.count(),
              finished});
  }

  const Dispatch& dispatch_;
  InstructionCounts& counts_;
  uint64_t threads_ = 1, resident_limit_ = 1;
  std::unique_ptr<GlobalShadow> shadow_;
  uint64_t start_ = 0, stride_ = 1;  // turn t runs workgroup start + t * stride, modulo their count
  std::atomic<uint64_t> started_ = 0, done_ = 0, instructions_ = 0, polls_ = 0;
  std::atomic<bool> stop_ = false, cut_short_ = false, polled_ = false;
  Clock::time_point began_ = Clock::now(), next_report_ = began_ + kReportInterval;
  bool reported_ = false;

  std::mutex mutex_;
  std::condition_variable idle_;
  uint64_t finished_ = 0;
  std::exception_ptr error_;
  WarningLog log_;
};

}  // namespace

uint64_t Dispatch::array_start(uint64_t address) const {
  const auto found = memory.try_find(address, 1, false);
  if (!found) return 0;
  uint64_t start = found->owner->range.address;
  for (const uint64_t pointer : argument_words())
    if (start < pointer && pointer <= address) start = pointer;
  return start;
}

void run_dispatch(const Dispatch& dispatch, InstructionCounts& counts) {
  const AllowFork allow;  // a launch may be long, so a fork waits only for the slices under way
  if (dispatch.workgroups > 0) Scheduler(dispatch, counts).run();
}

}  // namespace rocke::emu
