// Which compiler turns LLVM IR into a binary: the built-in LLVM, or ROCm's comgr.
#pragma once

#include <functional>

#include "emit/flavor.h"
#include "toolchain/compile.h"

namespace rocke {

struct Compiler {
  std::string name;
  std::string identity;  // differs between any two that could give different binaries
  const Flavor* flavor;
  std::function<std::vector<uint8_t>(const std::string& text, const Target&, Timings*)> compile;
};

// `name` is "builtin" or "comgr". An empty one is ROCKE_COMPILER for an AMD target, else "builtin".
const Compiler& choose_compiler(std::string_view name, const Target& target);

// The flavor to give it: its own, unless ROCKE_LLVM_FLAVOR overrides what was detected of comgr.
const Flavor& choose_flavor(const Compiler& compiler);

// Loads libamd_comgr, once. A library that is missing or unknown is a CompileError.
const Compiler& comgr_compiler();

// As compiler.compile, through the kernel cache.
std::vector<uint8_t> compile_cached(const std::string& text, const Target& target,
                                    const Compiler& compiler, Timings* timings = nullptr);

}  // namespace rocke
