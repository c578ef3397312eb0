// Follows a kernel's LDS accesses through LLVM's code generator, to write its LdsMap.
//
// LLVM merges, splits and moves accesses, and a source line does not always follow. What it knows
// about aliasing has to. So each array gets an alias scope that no instruction is in, and its
// accesses are marked as not aliasing that scope. This changes no code, and a merged access keeps
// the mark only if it holds for every part.
#pragma once

#include <llvm/IR/Module.h>

#include "toolchain/machine_passes.h"

// The library exports nothing that names a type of LLVM's.
#pragma GCC visibility push(hidden)

namespace rocke {

// Has `passes` add to `module` the map of the accesses that have !rocke.array.
void track_lds_arrays(llvm::Module& module, MachinePasses& passes);

}  // namespace rocke

#pragma GCC visibility pop
