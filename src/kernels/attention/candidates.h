// The configurations worth trying for a problem, with a model of their time.
#pragma once

#include "kernels/attention/arguments.h"

namespace rocke::attention {

std::vector<Candidate> forward_candidates(const Problem& problem, const Machine& machine);
std::vector<Candidate> append_candidates(const Problem& problem);
std::vector<Candidate> backward_candidates(const Problem& problem, const Machine& machine,
                                           bool deterministic);

// The pairs of a query and a key that the band leaves, in all heads. The host cannot read ragged
// lengths, so it takes them as equal, and a block table as full.
double visible_pairs(const Problem& problem);

}  // namespace rocke::attention
