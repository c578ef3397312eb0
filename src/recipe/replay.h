// From a recipe to its kernel, and from a kernel to a recipe with nothing left open.
#pragma once

#include <span>

#include "emit/flavor.h"
#include "recipe/recipe.h"

namespace rocke::recipe {

struct Kernel {
  ir::KernelDef definition;
  // The passes have run. They must not run again: a second round can change the text.
  bool finished = false;
};

// At the recipe's defaults; see with_arguments.
Kernel replay(const Recipe& recipe, const Target& target);

// Reads the IR's text form, or a finished kernel in CBOR or JSON.
Kernel read_kernel(std::span<const uint8_t> bytes);

Recipe finish(Kernel kernel);

// A hash of the kernel's finished IR, by which a planner knows that stored code takes the arguments
// and grid that it would launch it with. The passes put its ops in one order, so that every C++
// compiler's build of rocke gives the same stamp.
std::string stamp_of(Kernel kernel);

std::string lower(const Kernel& kernel, const Target& target, const Flavor& flavor);

// `name`, else ROCKE_LLVM_FLAVOR, else that of the built-in LLVM.
const Flavor& flavor_or_default(std::string_view name);

}  // namespace rocke::recipe
