// A kernel as LLVM IR text. The emitter only prints: each op's spelling is in the op table.
#pragma once

#include <string>

#include "emit/flavor.h"
#include "ir/kernel.h"

namespace rocke {

// Verifies `kernel` for `target` and prints it as it is.
std::string emit_llvm(const ir::KernelDef& kernel, const Target& target,
                      const Flavor& flavor = builtin_flavor());

// Runs the passes first. This is the text that is compiled.
std::string lower_to_llvm(ir::KernelDef kernel, const Target& target,
                          const Flavor& flavor = builtin_flavor());

// The target named by `arch`; if that is empty, the kernel's own, or else gfx950.
const Target& target_for(const ir::KernelDef& kernel, std::string_view arch);

}  // namespace rocke
