// Brings a bundle of an earlier format or release up to this one.
#pragma once

#include "dispatch/plan.h"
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

// Format 1 does not say which calls a stored kernel was for: it left out a recipe's further
// problems. An upgrade needs them, since the same call may now take other kernels, or more.
struct Match {
  Plan plan;
  size_t step;
  // The traits of the wanted spec that the step's lacks, then those that it has besides.
  std::pair<size_t, size_t> distance;
};

// Plans with a step that is as close to this spec as was found, the simplest first. From the
// closest `starts`, it changes one type, size, layout, tensor or option at a time, while that
// helps. `plan` gives nothing for a call and configuration that are refused.
std::vector<Match> find_calls(
    const std::vector<Plan>& starts, std::string_view family, std::string_view spec,
    const std::function<std::optional<Plan>(const Call&, const std::string&)>& plan);

}  // namespace rocke::recipe
