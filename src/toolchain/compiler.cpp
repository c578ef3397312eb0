#include "toolchain/compiler.h"

#include "support/error.h"
#include "support/system.h"
#include "support/text.h"
#include "toolchain/cache.h"
#include "toolchain/stopwatch.h"

namespace rocke {

const Compiler& choose_compiler(std::string_view name, const Target& target) {
  static const Compiler builtin{"builtin", format("LLVM {}", llvm_version()), &builtin_flavor(),
                                compile_llvm};
  const std::string given =
      name.empty() ? environment("ROCKE_COMPILER").value_or("builtin") : std::string(name);
  const std::string wanted = normalized(given);
  if (wanted == "builtin") return builtin;
  if (wanted != "comgr")
    fail("{} is {}, but must be builtin or comgr.", name.empty() ? "ROCKE_COMPILER" : "compiler",
         in_quotes(given));
  if (target.has(Feature::Amdgpu)) return comgr_compiler();
  if (name.empty()) return builtin;
  fail("comgr compiles for AMD GPUs only. Use the builtin compiler for {}.", target.name);
}

const Flavor& choose_flavor(const Compiler& compiler) {
  if (compiler.name == "builtin") return *compiler.flavor;
  const auto name = environment("ROCKE_LLVM_FLAVOR");
  try {
    return name ? llvm_flavor(*name) : *compiler.flavor;
  } catch (const ValueError& error) {
    fail("ROCKE_LLVM_FLAVOR: {}", error.what());
  }
}

std::vector<uint8_t> compile_cached(const std::string& text, const Target& target,
                                    const Compiler& compiler, Timings* timings) {
  Stopwatch watch(timings);
  const KernelCache cache = KernelCache::from_environment();
  constexpr int kRevision = 4;  // raise it when a compiler makes other code of the same text
  const std::string key =
      format("rocke {} {}\n{}\n{}\n{}", version(), kRevision, compiler.identity, target.name, text);
  if (auto binary = cache.find(key)) {
    watch.lap("cache");
    return std::move(*binary);
  }
  std::vector<uint8_t> binary = compiler.compile(text, target, timings);
  cache.store(key, binary);
  return binary;
}

}  // namespace rocke
