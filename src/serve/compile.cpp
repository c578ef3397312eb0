#include "serve/compile.h"

#include "toolchain/compiler.h"

namespace rocke {

recipe::Bytes compile_replayed(const recipe::Kernel& kernel, const Target& target) {
  return compile_as_flavor(kernel, target, "");
}

recipe::Bytes compile_as_flavor(const recipe::Kernel& kernel, const Target& target,
                                std::string_view flavor) {
  const Compiler& compiler = choose_compiler("", target);
  const bool own = flavor.empty() || compiler.name == "builtin";
  const Flavor& chosen = own ? choose_flavor(compiler) : llvm_flavor(flavor);
  return compile_cached(recipe::lower(kernel, target, chosen), target, compiler);
}

}  // namespace rocke
