// Latent attention (MLA): a paged cache whose values are the first columns of its keys. One tile in
// LDS then serves both products. The kernel takes the forward kernel's place, with the same jobs,
// arguments and merge.
#pragma once

#include "kernels/attention/families.h"

namespace rocke::attention {

inline constexpr int kMaxLatentValues = 512;

// The rows of Role::Parts in which a batch-invariant workgroup folds a tile of this height.
inline int folding_rows(int height, int dim) { return (height * kMaxLatentValues + dim - 1) / dim; }

// None unless the problem's values are its keys, and the kernel takes all else that it has.
std::vector<Candidate> latent_candidates(const Problem& problem, const Machine& machine);

// Why a configuration would not give the bits of the latent candidates; empty if it would. Nothing
// if there are no such candidates.
std::optional<std::string> latent_invariance_obstacle(const Problem& problem, const Config& config,
                                                      const Target& target);

// The problem as a latent configuration sees it. The tiles of a sequence should run side by side,
// so that all but one find the keys in L2. So one KV head counts as several, each with a tile's
// heads.
Problem latent_problem(Problem problem, const Config& config);

// Why neither latent kernel takes these tensors under this schedule; empty if one does.
std::string latent_obstacle(const Spec& spec);
// A spec that cannot work is a ValueError.
Pass latent_pass(const Spec& spec, const Target& target);
ir::KernelDef build_latent(const Spec& spec, const Target& target);

}  // namespace rocke::attention
