// From a call to the launches that carry it out, with the reason for the choice.
//
// A plan holds no real address. Tensor i is placed at base_of(i), plus the low four bits of its own
// address, and the workspace after the last port. relocate() puts the real ones in.
#pragma once

#include <span>

#include "kernels/operation.h"

namespace rocke {

struct Plan {
  Call call;                 // with its outputs
  std::vector<size_t> made;  // the ports of the outputs that the caller must allocate, dense
  std::vector<bool> writes;  // by port
  std::string config;
  std::string reason;              // for the choice, in a few words
  std::vector<Candidate> ranking;  // empty if the caller chose
  std::vector<Step> steps;
  uint64_t workspace_bytes = 0;
  size_t tuned = 0;  // so many of the ranking's first have a tuned time
};

// With no `config`, the best candidate's.
Plan plan_call(Call call, const Machine& machine, const Settings& config = {});

// The launch that does the main work. A plan with none is a ValueError.
const Step& main_step(const Plan& plan);

// The reason, then the best candidates with their costs, and why others cannot run.
std::string explain(const Plan& plan);

// `addresses` has one for each port, then the workspace's. Each has the planned low four bits.
void relocate(LaunchPlan& launch, std::span<const uint64_t> addresses);

}  // namespace rocke
