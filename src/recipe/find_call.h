// Format 1 does not say which calls a stored kernel was for: it left out a recipe's further
// problems. An upgrade needs them, since the same call may now take other kernels, or more.
#pragma once

#include "dispatch/plan.h"

namespace rocke::recipe {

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
