// The launch of the kernel that normalises and rotates new tokens, and writes them to a cache.
#pragma once

#include "kernels/attention/arguments.h"

namespace rocke::attention {

Work append_work(const Problem& problem, const Machine& machine);
void add_append(Planner& planner, const Problem& problem);

}  // namespace rocke::attention
