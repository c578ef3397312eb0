#include "ops/executor.h"

#include <atomic>
#include <set>
#include <utility>

#include "lang/program.h"
#include "support/fork.h"

namespace rocke {
namespace {

constexpr size_t kMaxPlans = 4096;

std::atomic<uint64_t> current_generation;

struct LiveExecutors {
  std::mutex mutex;
  std::set<Executor*> all;
};

// Never destroyed: a program's own static objects may free their ops later.
LiveExecutors& live_executors() {
  static auto& live = *new LiveExecutors;
  return live;
}

}  // namespace

Executor::Executor(std::shared_ptr<const Operation> operation) : operation_(std::move(operation)) {
  const std::scoped_lock lock(live_executors().mutex);
  live_executors().all.insert(this);
}

Executor::~Executor() {
  const DelayFork delay;
  const std::scoped_lock lock(live_executors().mutex);
  live_executors().all.erase(this);
}

std::shared_ptr<Device> Executor::droppable(std::shared_ptr<Device> device) {
  Device* address = device.get();
  return {address, [held = std::move(device)](const Device*) mutable {
            const DelayFork delay;
            const std::scoped_lock lock(live_executors().mutex);
            for (Executor* executor : live_executors().all) executor->forget(*held);
            held.reset();
          }};
}

void Executor::forget(const Device& device) {
  kernels_.forget(device);
  const std::scoped_lock lock(mutex_);
  std::erase_if(plans_, [&](const auto& each) { return each.second.device == &device; });
}

std::shared_ptr<Executor> Executor::of(std::string_view name) {
  // Never destroyed: by then a driver may have been unloaded.
  static const auto& all = *[] {
    auto* table = new std::map<const Operation*, std::shared_ptr<Executor>>;
    for (const Operation* op : operations())
      (*table)[op] =
          std::make_shared<Executor>(std::shared_ptr<const Operation>(op, [](const Operation*) {}));
    return table;
  }();
  return all.at(&rocke::operation(name));
}

void Executor::forget_plans() { ++current_generation; }

std::shared_ptr<const Prepared> Executor::find(const Request& request, const Device& device) {
  const std::string key = plan_key(*operation_, request, device);
  const std::scoped_lock lock(mutex_);
  const auto found = plans_.find(key);
  return found != plans_.end() && generation_ == current_generation ? found->second.prepared
                                                                    : nullptr;
}

std::shared_ptr<const Prepared> Executor::prepare(const Request& request,
                                                  const std::shared_ptr<Device>& device) {
  std::string key = plan_key(*operation_, request, *device);
  const uint64_t generation = current_generation;
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(generation_, generation) != generation || plans_.size() >= kMaxPlans)
      plans_.clear();
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second.prepared;
  }
  if (kernels_.trim()) {
    const std::scoped_lock lock(mutex_);
    plans_.clear();  // they hold those kernels too
  }
  const DeviceInfo& info = device->info();
  const Machine machine = Machine{target(info.arch), info.compute_units}.on_card(info.product);
  Plan plan = plan_call(to_call(*operation_, request), machine, request.config);
  std::vector<std::shared_ptr<Function>> functions;
  uint32_t scratch = 0;
  uint32_t* const wanted = lang::program_of(*operation_) ? &scratch : nullptr;
  for (const Step& step : plan.steps)
    functions.push_back(kernels_.get(step, request.codegen, *device, wanted));
  // The functions keep the device alive. A copy of the caller's handle would keep that alive too.
  const std::shared_ptr<Device> unowned(std::shared_ptr<void>(), device.get());
  auto prepared = std::make_shared<const Prepared>(std::move(plan), unowned, std::move(functions));
  prepared->unreported_scratch = scratch;
  const std::scoped_lock lock(mutex_);
  if (generation_ == generation) plans_[std::move(key)] = {device.get(), prepared};
  return prepared;
}

}  // namespace rocke
