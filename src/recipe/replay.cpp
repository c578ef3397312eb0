#include "recipe/replay.h"

#include "emit/llvm.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "recipe/bytes.h"
#include "recipe/document.h"
#include "support/error.h"
#include "support/fnv.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke::recipe {
namespace {

Kernel read_finished(const Recipe& recipe) {
  Kernel kernel{ir::parse(recipe.text), true};
  kernel.definition.stored = true;
  if (kernel.definition.arch != recipe.arch ||
      ir::symbol_name(kernel.definition.name) != recipe.name)
    fail("the finished kernel {} does not have the name and target that its text has.",
         in_quotes(recipe.name));
  return kernel;
}

}  // namespace

Kernel replay(const Recipe& recipe, const Target& target) {
  if (recipe.kind == Recipe::Kind::Library)
    return {family(recipe.family).build(spec_of(recipe), target)};
  if (recipe.program) return {lang::build(*recipe.program, target, arguments_on(recipe, target))};
  Kernel kernel = read_finished(recipe);
  ir::verify(kernel.definition, target);
  return kernel;
}

Kernel read_kernel(std::span<const uint8_t> bytes) {
  if (!looks_like_document(bytes)) return {ir::parse(as_text(bytes))};
  const Recipe recipe = read_document(bytes);
  if (recipe.kind != Recipe::Kind::Finished)
    fail("this is a recipe, not a kernel. Replay it to get one.");
  return read_finished(recipe);
}

Recipe finish(Kernel kernel) {
  ir::KernelDef& definition = kernel.definition;
  if (!kernel.finished) {
    ir::verify(definition);
    optimize(definition);
    if (!definition.arch.empty()) check_wave_ops(definition, target(definition.arch));
  }
  return {.name = ir::symbol_name(definition.name),
          .arch = definition.arch,
          .text = ir::print(definition)};
}

std::string stamp_of(Kernel kernel) {
  return format("{:016x}", fnv(finish(std::move(kernel)).text));
}

std::string lower(const Kernel& kernel, const Target& target, const Flavor& flavor) {
  return kernel.finished ? emit_llvm(kernel.definition, target, flavor)
                         : lower_to_llvm(kernel.definition, target, flavor);
}

const Flavor& flavor_or_default(std::string_view name) {
  if (!name.empty()) return llvm_flavor(name);
  const std::optional<std::string> chosen = environment("ROCKE_LLVM_FLAVOR");
  return chosen ? llvm_flavor(*chosen) : builtin_flavor();
}

}  // namespace rocke::recipe
