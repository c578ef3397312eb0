// The forward kernel, for every target, layout and feature.
#pragma once

#include "kernels/attention/spec.h"

namespace rocke::attention {

// Everything about the kernel that needs no builder. A spec that cannot work is a ValueError.
struct ForwardPlan {
  ForwardPlan(const Spec& spec, const Target& target);

  Spec spec;
  tile::MmaLayouts scores, output;
  std::vector<Role> roles;  // by ring
  tile::PipelinePlan pipeline;
};

}  // namespace rocke::attention
