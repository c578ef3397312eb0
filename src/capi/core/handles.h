// The handles of rocke/core.h.
#pragma once

#include "capi/boundary.h"
#include "recipe/replay.h"
#include "rocke/core.h"

// NOLINTBEGIN(readability-identifier-naming)
struct rocke_kernel {
  rocke::recipe::Kernel kernel;
  std::string symbol = rocke::ir::symbol_name(kernel.definition.name);
};

struct rocke_recipe {
  explicit rocke_recipe(rocke::recipe::Recipe read);

  // With these as its defaults.
  rocke::recipe::Recipe at(const rocke_parameter* given, size_t count) const;

  const rocke::recipe::Recipe recipe;
  std::vector<rocke_parameter> parameters;  // they point into `recipe`
};
// NOLINTEND(readability-identifier-naming)
