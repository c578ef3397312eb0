#include "serve/compile.h"

#include "toolchain/compiler.h"

namespace rocke {

recipe::Bytes compile_replayed(const recipe::Kernel& kernel, const Target& target) {
  const Compiler& compiler = choose_compiler("", target);
  return compile_cached(recipe::lower(kernel, target, choose_flavor(compiler)), target, compiler);
}

}  // namespace rocke
