// Runs calls of an op with the code that a bundle holds. Nothing is compiled.
#pragma once

#include "ops/executor.h"
#include "recipe/bundle.h"

namespace rocke {

// With no `symbol`, the binary's only kernel.
std::shared_ptr<Function> load_function(Device& device, std::span<const uint8_t> binary,
                                        std::string_view symbol);

class BundledOp {
 public:
  // `name` is the key of a recipe in the bundle, or else a library op.
  BundledOp(std::shared_ptr<const recipe::Bundle> bundle, const std::string& name);

  const recipe::Launcher& launcher() const { return launcher_; }

  // Takes the best-ranked candidate whose kernels are all in the bundle. For a Python kernel, it
  // takes the widest forms that the bundle has and the tensors allow.
  std::shared_ptr<const Prepared> prepare(const Request& request,
                                          const std::shared_ptr<Device>& device);

 private:
  Plan choose(const Call& call, const Machine& machine, std::string_view config) const;
  // `best`, or else the plan of another configuration, if the bundle has all its kernels.
  std::optional<Plan> find_held(const Plan& best, const Call& call, const Machine& machine,
                                std::string_view config) const;
  Plan choose_forms(const Plan& wanted, const Machine& machine) const;
  const Step* missing_step(const Plan& plan, const Target& target) const;

  std::shared_ptr<const recipe::Bundle> bundle_;
  recipe::Launcher launcher_;
  std::string owner_;  // the key that its code is filed under; empty for a library op's
  std::shared_ptr<const lang::Program> program_;  // null for a library op
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Prepared>> plans_;
  // A function keeps its device alive, so the address names one device.
  std::map<std::pair<const Device*, std::string>, std::shared_ptr<Function>> loaded_;
};

}  // namespace rocke
