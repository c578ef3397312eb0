// Checks a whole kernel. LLVM ends the process on what it cannot compile, so nothing reaches it
// without passing here.
#pragma once

#include "ir/kernel.h"

namespace rocke::ir {

// Every value is defined once and used where it is visible, and every op has the right types.
void verify(const KernelDef& kernel);

// Also: `target` has every op, and enough LDS.
void verify(const KernelDef& kernel, const Target& target);

}  // namespace rocke::ir
