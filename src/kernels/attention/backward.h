// The backward pass: its candidates, its launches and its kernels.
#pragma once

#include "kernels/attention/families.h"

namespace rocke::attention {

std::vector<Candidate> backward_candidates(const Problem& problem, const Machine& machine,
                                           bool deterministic);
void plan_backward(Problem problem, const Config& config, bool deterministic, Planner& planner);
std::vector<const Family*> backward_families();

// A spec that cannot work is a ValueError.
Pass backward_pass(const Spec& spec, const Target& target);

// The backward pass: Stats, then dq, then dk and dv. The fused pass gives those two, and sums that
// build_dq's kernel finishes. The backward kernel gives dk and dv if its spec has those tensors.
ir::KernelDef build_stats(const Spec& spec, const Target& target);
ir::KernelDef build_backward(const Spec& spec, const Target& target);
ir::KernelDef build_dq(const Spec& spec, const Target& target);

// The fused pass's product for dq. Its `c` also gives the order of the elements of DqSums.
tile::MmaLayouts dq_product(const Spec& spec, const Target& target);

// Where this thread's first four elements of a tile's sums are. The next four are a team further
// on.
Value dq_sums(const Arguments& arguments, const tile::Team& team, Value batch, Value tile,
              Value head);

}  // namespace rocke::attention
