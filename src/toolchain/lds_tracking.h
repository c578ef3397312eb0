// Follows a kernel's LDS accesses through LLVM's code generator, to write its LdsMap.
//
// LLVM merges, splits and moves accesses, and a source line does not always follow. What it knows
// about aliasing has to. So each array gets an alias scope that no instruction is in, and its
// accesses are marked as not aliasing that scope. This changes no code, and a merged access keeps
// the mark only if it holds for every part.
#pragma once

#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>

#include <memory>

// The library exports nothing that names a type of LLVM's.
#pragma GCC visibility push(hidden)

namespace rocke {

// An empty pass manager for compiling `module`, which also adds the map of the accesses that have
// !rocke.array.
std::unique_ptr<llvm::legacy::PassManager> track_lds_arrays(llvm::Module& module);

}  // namespace rocke

#pragma GCC visibility pop
