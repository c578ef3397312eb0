// Runs calls of an op with the code that a bundle holds. Code is launched only if it was compiled
// from the very kernel that this release builds for the step.
#pragma once

#include "kernels/common/memo.h"
#include "ops/executor.h"
#include "recipe/bundle.h"
#include "recipe/replay.h"

namespace rocke {

// With no `symbol`, the binary's only kernel.
std::shared_ptr<Function> load_function(Device& device, std::span<const uint8_t> binary,
                                        std::string_view symbol);

// What a library with a compiler does about a bundle of another release. The runtime has none.
struct Upgrader {
  // The bundle upgraded in memory for one target. The binaries that it lacked are left empty.
  std::function<std::shared_ptr<const recipe::Bundle>(const Target&)> upgraded;
  recipe::Bytes (*compile)(const recipe::Kernel&, const Target&);
};

class BundledOp {
 public:
  // `name` is the key of a recipe in the bundle, or else a library op.
  BundledOp(std::shared_ptr<const recipe::Bundle> bundle, const std::string& name,
            std::optional<Upgrader> upgrader);

  const recipe::Launcher& launcher() const { return launcher_; }

  // Takes the best-ranked candidate whose kernels are all in the bundle. For a Python kernel, it
  // takes the widest forms that the bundle has and the tensors allow.
  std::shared_ptr<const Prepared> prepare(const Request& request,
                                          const std::shared_ptr<Device>& device);

 private:
  std::shared_ptr<const Prepared> prepare_from(const recipe::Bundle& bundle, const Request& request,
                                               const std::shared_ptr<Device>& device);
  Plan choose(const recipe::Bundle& bundle, const Call& call, const Machine& machine,
              std::string_view config);
  std::vector<std::string> configs_to_try(const recipe::Bundle& bundle, const Plan& best,
                                          const Target& target) const;
  Plan choose_forms(const recipe::Bundle& bundle, const Plan& wanted, const Machine& machine) const;
  // The names of the records that hold a step's stamp, and the binary of this release's kernel.
  std::string code_record(const Step& step, const Target& target) const;
  std::string kernel_record(const recipe::Bundle& bundle, const Step& step, const Target& target);

  std::shared_ptr<const recipe::Bundle> bundle_;
  std::optional<Upgrader> upgrader_;
  Memo<std::string> stamps_;
  recipe::Launcher launcher_;
  std::string owner_;  // the key that its code is filed under; empty for a library op's
  std::shared_ptr<const lang::Program> program_;  // null for a library op
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Prepared>> plans_;
  std::mutex loading_;  // guards loaded_, so that calls with a plan never wait for the compiler
  // A function keeps its device alive, so the address names one device.
  std::map<std::pair<const Device*, std::string>, std::shared_ptr<Function>> loaded_;
};

}  // namespace rocke
