// Lets rocke run steps of its own between the passes of LLVM's code generator.
#pragma once

#include <llvm/CodeGen/MachineFunction.h>
#include <llvm/IR/LegacyPassManager.h>

#include <functional>
#include <vector>

// The library exports nothing that names a type of LLVM's.
#pragma GCC visibility push(hidden)

namespace rocke {

class MachinePasses : public llvm::legacy::PassManager {
 public:
  // A step may change instructions, but not blocks or branches.
  using Step = std::function<void(llvm::MachineFunction&)>;

  // Runs the steps on either side of LLVM's pass of this name. `after` may be empty.
  void around(std::string_view pass, Step before, Step after = {});
  void add(llvm::Pass* pass) override;
  // Fails if LLVM has added no pass of a name that `around` was given.
  void check_all_placed() const;

 private:
  struct Hook {
    std::string_view pass;
    Step before, after;
  };
  std::vector<Hook> waiting_;
};

// LLVM may select a scalar instruction for a value that differs by lane, and count on a later pass
// to move it to the vector unit. That pass assumes that the value is uniform, and where three or
// more scalar instructions follow, it may read the first lane instead. LLVM 22 does this to chains
// of (a << 1..4) + b (llvm/llvm-project#198508). This makes the pass move every such instruction.
void keep_divergent_values_in_vgprs(MachinePasses& passes);

// On gfx11, a dual-issue instruction whose two first or two second sources are VGPRs of one parity
// may read one of them too early (llvm/llvm-project#220348). This exchanges a half's sources where
// that helps, and otherwise leaves the two instructions apart.
void pair_only_across_parities(MachinePasses& passes);

}  // namespace rocke

#pragma GCC visibility pop
