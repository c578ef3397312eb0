#include "ops/executor.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "support/error.h"

namespace rocke {
namespace {

constexpr size_t kMaxPlans = 4096;

std::atomic<uint64_t> current_generation;

}  // namespace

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
  const std::string key = plan_key(request, device);
  const std::scoped_lock lock(mutex_);
  const auto found = plans_.find(key);
  return found != plans_.end() && generation_ == current_generation ? found->second : nullptr;
}

std::shared_ptr<const Prepared> Executor::prepare(const Request& request,
                                                  const std::shared_ptr<Device>& device) {
  std::string key = plan_key(request, *device);
  const uint64_t generation = current_generation;
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(generation_, generation) != generation || plans_.size() >= kMaxPlans)
      plans_.clear();
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  }
  const Machine machine{target(device->info().arch), device->info().compute_units};
  Plan plan = plan_call(to_call(*operation_, request), machine, request.config);
  std::vector<std::shared_ptr<Function>> functions;
  for (const Step& step : plan.steps)
    functions.push_back(kernels_.get(step, request.codegen, *device));
  auto prepared = std::make_shared<const Prepared>(std::move(plan), device, std::move(functions));
  const std::scoped_lock lock(mutex_);
  if (generation_ == generation) plans_[std::move(key)] = prepared;
  return prepared;
}

}  // namespace rocke
