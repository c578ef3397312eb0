// Runs calls of one op: plans, compiles and loads once, then only launches.
//
//   auto prepared = executor.prepare(request, device);
//   ... allocate prepared->plan.made, and put them in request.tensors ...
//   prepared->run(request.tensors, stream);
#pragma once

#include <atomic>
#include <unordered_map>

#include "dispatch/plan.h"
#include "ops/kernel_table.h"
#include "ops/tensor.h"

namespace rocke {

using Overlaps = std::vector<std::optional<Overlap>>;  // by port; empty if there are none

struct Request {
  std::vector<const Tensor*> tensors;  // by port; null for one that is left out
  std::vector<std::optional<Option>> options;
  std::string config;  // empty for the dispatcher's choice
  std::string codegen = "llvm";
  std::optional<Overlaps> overlaps = {};  // for tensors that have no real addresses
};

// For an op that orders them, each names the first of all that are linked by overlaps. Any other op
// has only those of its ports that alias.
Overlaps find_overlaps(const Operation& operation, const Request& request);

// Checks the options' kinds and the tensors' sizes.
Call to_call(const Operation& operation, const Request& request);

// Equal for two requests that have the same plan.
std::string plan_key(const Operation& operation, const Request& request, const Device& device);

class Prepared {
 public:
  Prepared(Plan made, std::shared_ptr<Device> device,
           std::vector<std::shared_ptr<Function>> functions);

  // `tensors` are like those that were planned for, with the outputs that had to be made. Memory
  // for the workspace is the caller's if given: at least plan.workspace_bytes, on 16 bytes.
  void run(std::span<const Tensor* const> tensors, Stream stream,
           const Tensor* workspace = nullptr) const;

  Plan plan;
  // The scratch bytes of a user's kernel that was compiled for this plan, until they are reported.
  mutable std::atomic<uint32_t> unreported_scratch = 0;

 private:
  void check(std::span<const Tensor* const> tensors) const;

  std::shared_ptr<Device> device_;
  std::vector<std::shared_ptr<Function>> functions_;  // by step
};

class Executor {
 public:
  explicit Executor(std::shared_ptr<const Operation> operation);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  // That of a registered op.
  static std::shared_ptr<Executor> of(std::string_view name);

  const Operation& operation() const { return *operation_; }
  std::shared_ptr<const Prepared> prepare(const Request& request,
                                          const std::shared_ptr<Device>& device);
  // What prepare would give, if that takes no planning; else null.
  std::shared_ptr<const Prepared> find(const Request& request, const Device& device);
  // Later calls are planned again, as they must be when tuning results change.
  static void forget_plans();
  // Executors keep plans and kernels by the device's address, and those keep the device alive. When
  // the last copy of this handle goes, they all let go of it. A device that does not last as long
  // as the process must be used through one.
  static std::shared_ptr<Device> droppable(std::shared_ptr<Device> device);

 private:
  struct KeptPlan {
    const Device* device;
    std::shared_ptr<const Prepared> prepared;
  };

  void forget(const Device& device);

  std::shared_ptr<const Operation> operation_;
  KernelTable kernels_;
  std::mutex mutex_;
  uint64_t generation_ = 0;
  std::unordered_map<std::string, KeptPlan> plans_;
};

}  // namespace rocke
