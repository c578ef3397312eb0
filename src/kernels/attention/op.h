// From a call to a problem, from that to the configurations worth trying, and from one to launches.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/common/views.h"

namespace rocke::attention {

enum class Kind : uint8_t { Forward, Paged, Backward, Append };

// [batch, token, head, last], as tensors lie in memory, with the axes that their roles have.
inline TensorArg by_heads(const TensorArg& tensor) { return permuted(tensor, {0, 2, 1, 3}); }

// What is wrong is refused here, by name. States the call's outputs too.
Problem read_call(Call& call, Kind kind);

std::vector<Candidate> forward_candidates(const Problem& problem, const Machine& machine);
// Those for wgmma, if the target has it and the problem has many queries and no tensor of masks.
std::vector<Candidate> prefill_candidates(const Problem& problem, const Machine& machine);
std::vector<Candidate> append_candidates(const Problem& problem);

// The bytes of those of these tensors that the problem has.
double bytes_of(const Problem& problem, std::initializer_list<Role> roles);

// Of the kernel that merges the splits of the keys.
Work merge_work(const Problem& problem, int splits);

// The pairs of a query and a key that the band leaves, in all heads. The host cannot read ragged
// lengths, so it takes them as equal, and a block table as full.
double visible_pairs(const Problem& problem);

Family family_of(std::string name, ir::KernelDef (*build)(const Spec&, const Target&));
// Launches one of the small kernels around a pass, unless it has no workgroups.
void add_auxiliary(Planner& planner, const Family& family, const Problem& problem, const Spec& spec,
                   double workgroups, int threads);

}  // namespace rocke::attention
