// Brings a bundle of an earlier format or release up to this one.
#pragma once

#include "recipe/bundle_writer.h"

namespace rocke::recipe {

struct Upgraded {
  Bytes file;
  // Calls and Python kernels that this release refuses with or without a bundle, and why.
  std::vector<std::string> refused;
};

// Keeps every entry with its stored code, and gives the planners this release's kernels for all
// that the bundle served on `targets`. It compiles only those that the bundle lacks. A bundle that
// lacks none comes back byte for byte. No tuning store is read.
Upgraded upgrade(const Bundle& old, const std::vector<const Target*>& targets,
                 const BundleWriter::Compiler& compiler);

}  // namespace rocke::recipe
