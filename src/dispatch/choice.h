// Which configuration runs a call: a tuned one, else a learned ranker's, else the cost model's.
#pragma once

#include "kernels/operation.h"

namespace rocke {

struct Choice {
  std::vector<Candidate> ranking;  // best first, then those with an obstacle
  size_t tuned = 0;                // so many of the first have a tuned time as their cost
  std::string reason;
};

// For a checked call. The user's store comes before rocke's own.
Choice choose_config(const Call& call, const Machine& machine);

}  // namespace rocke
