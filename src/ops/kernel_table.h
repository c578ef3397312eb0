// The kernels that this process has compiled, so that each spec is compiled and loaded once.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "ir/kernel.h"
#include "runtime/device.h"

namespace rocke {

// One kernel, compiled at its first use and loaded on each device that asks for it.
class LazyKernel {
 public:
  LazyKernel(std::function<ir::KernelDef()> build, const Target& target)
      : build_(std::move(build)), target_(target) {}

  std::shared_ptr<Function> on(Device& device);

 private:
  std::function<ir::KernelDef()> build_;
  const Target& target_;
  std::mutex mutex_;
  std::string symbol_;
  std::vector<uint8_t> binary_;
  // A function keeps its device alive, so the address names one device for as long as it is here.
  std::vector<std::pair<const Device*, std::shared_ptr<Function>>> loaded_;
};

// One family's kernels by spec and target. A Plan has the fields `spec` and `target`.
template <class Plan>
class KernelTable {
 public:
  using Spec = decltype(Plan::spec);

  struct Entry {
    Entry(Plan made, ir::KernelDef (*build)(const Plan&))
        : plan(std::move(made)), kernel([this, build] { return build(plan); }, *plan.target) {}
    Plan plan;
    LazyKernel kernel;
  };

  KernelTable(Plan (*plan)(const Spec&, const Target&), ir::KernelDef (*build)(const Plan&))
      : plan_(plan), build_(build) {}

  Entry& get(const Spec& spec, const Target& target) {
    const std::scoped_lock lock(mutex_);
    auto found = entries_.begin();
    while (found != entries_.end() && (found->plan.target != &target || found->plan.spec != spec))
      ++found;
    if (found == entries_.end()) return entries_.emplace_front(plan_(spec, target), build_);
    // A program uses few specs at a time, so the latest are searched first.
    entries_.splice(entries_.begin(), entries_, found);
    return *found;
  }

 private:
  Plan (*plan_)(const Spec&, const Target&);
  ir::KernelDef (*build_)(const Plan&);
  std::mutex mutex_;
  std::list<Entry> entries_;
};

// The kernel that a call would run.
struct KernelChoice {
  std::string config;
  std::string explanation;
  ir::KernelDef kernel;
};

}  // namespace rocke
