// From a call to a problem, from that to the configurations worth trying, and from one to launches.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/common/views.h"

namespace rocke::attention {

// Terms has the inputs of Backward, and gives the gradients of the bias, the slopes and the sinks.
enum class Kind : uint8_t { Forward, Paged, Backward, Append, Terms };

// [batch, token, head, last], as tensors lie in memory, with the axes that their roles have.
inline TensorArg by_heads(const TensorArg& tensor) { return permuted(tensor, {0, 2, 1, 3}); }

// What is wrong is refused here, by name. States the call's outputs too.
Problem read_call(Call& call, Kind kind);
// norm_eps and norm_offset.
void read_norm_options(const Call& call, Problem& problem);

std::vector<Candidate> forward_candidates(const Problem& problem, const Machine& machine);
// Those whose keys the host splits, and those of a paged cache, which are made from them.
std::vector<Candidate> split_candidates(const Problem& problem, const Machine& machine);
std::vector<Candidate> paged_candidates(const Problem& problem, const Machine& machine);
// The pass for a mixed batch's sequences of few rows.
Config few_rows_config(const Problem& problem, const Machine& machine);
// Sets how the keys of a pass of few rows are divided, if that many workgroups fit a compute unit.
void balance_rows(Config& config, const Problem& problem, const Machine& machine, int on_a_unit);
// Whether the decode kernel's offsets reach all of the cache.
bool cache_is_near(const Problem& problem);
// An estimate of that number for the forward kernel.
int workgroups_on_unit(const Spec& spec, const Target& target);
// The keys of a step under batch invariance, and why a configuration would give other bits.
int invariant_width(const Problem& problem, const Target& target);
std::string invariance_obstacle(const Problem& problem, const Config& config, const Target& target);
// Those for wgmma, if the target has it and the problem has many queries and no block mask.
std::vector<Candidate> prefill_candidates(const Problem& problem, const Machine& machine);

// The bytes of those of these tensors that the problem has.
double bytes_of(const Problem& problem, std::initializer_list<Role> roles);

// Of the kernel that merges the splits of the keys.
Work merge_work(const Problem& problem, int splits);

// The pairs of a query and a key that the band leaves, in all heads. The host cannot read ragged
// lengths, so it takes them as equal, and a block table as full.
double visible_pairs(const Problem& problem);

void plan_forward(Problem problem, const Config& config, Planner& planner);
std::vector<const Family*> forward_families();

Family family_of(std::string name, ir::KernelDef (*build)(const Spec&, const Target&));
// Launches one of the small kernels around a pass, unless it has no workgroups.
void add_auxiliary(Planner& planner, const Family& family, const Problem& problem, const Spec& spec,
                   double workgroups, int threads);

}  // namespace rocke::attention
