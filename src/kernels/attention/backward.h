// The backward pass: its candidates, its launches and its kernels.
//
// With p = exp(logits - lse) and ds = p (dout v' - sum(out dout)):
//
//   dq = scale ds k        dk = scale ds' q        dv = p' dout
//
// A workgroup keeps a tile of one side, and the other side passes by. Each side's pass recomputes
// the scores, and sums in a fixed order. The fused pass over keys also adds its share of dq to sums
// in memory, which saves the other pass. The order of those additions varies, so only integer sums
// give the same bits each time; see backward_sums.h.
//
//              stats  ->  keys, queries  ->  sums, if the pass over keys was split
//              stats  ->  fused          ->  sums
//   bounds ->  stats  ->  fused          ->  sums  ->  queries, if integers would not do
//
// Under a block mask, a kernel before each pass lists its steps.
#pragma once

#include "kernels/attention/families.h"

namespace rocke::attention {

std::vector<Candidate> backward_candidates(const Problem& problem, const Machine& machine,
                                           bool deterministic);
void plan_backward(Problem problem, const Config& config, bool deterministic, Planner& planner);
// Gives the problem Role::Stats, and launches the kernel that fills it; see statistics.h. `config`
// is that of the kernels that will compute the scores again, of which the atom matters.
void add_statistics(Problem& problem, Planner& planner, const Config& config = {});
std::vector<const Family*> backward_families();

// What one kind of workgroup sums.
struct Sweep {
  Side side;
  // Index 0 is dq or dk, whose weights are ds, and index 1 is dv. In the same way, index 0 of any
  // pair of this pass belongs to q and k, and index 1 to dout and v.
  std::array<bool, 2> sums;

  Role passing(int i) const;
  Role kept(int i) const;
  Role list() const { return side == Side::Keys ? Role::KeyLists : Role::Lists; }
  // Of q k' and dout v'. dv alone needs only the first.
  int score_products() const { return sums[0] ? 2 : 1; }
  // The workgroups that share the columns of its results.
  int parts(const Spec& spec) const;
};

// Those that give the gradients which the spec has tensors for, the keys' first.
std::vector<Sweep> sweeps_of(const Spec& spec);

// Wider heads would leave the relay kernel's third group of waves too few registers.
inline constexpr int kMostRelayDim = 96;
// Whether the fused pass is the kernel of backward_relay.cpp, which needs a third stage.
inline bool relays(const Spec& spec) {
  const Config& config = spec.config;
  return config.fused && config.pipeline.engine == tile::CopyEngine::Tma &&
         config.pipeline.stages > 2 && config.tile[1] == 64 &&
         std::max(spec.dims[0], spec.dims[1]) <= kMostRelayDim;
}

// A spec that cannot work is a ValueError. Of several sweeps, this has the first one's side and
// parts.
Pass backward_pass(const Spec& spec, const Target& target);
// The workgroups of a launch with several sweeps.
double count_jobs_together(const Problem& problem, const Spec& spec);

// A kernel's spec has the tensors that it writes. The stats kernel's has the atom of the passes.
ir::KernelDef build_stats(const Spec& spec, const Target& target);
ir::KernelDef build_backward(const Spec& spec, const Target& target);
ir::KernelDef build_step_lists(const Spec& spec, const Target& target);
ir::KernelDef build_sums(const Spec& spec, const Target& target);

// A workgroup of the sums kernel takes a tile of dq, or this much of a head of dk or dv.
inline constexpr int kSumsThreads = 128;
inline constexpr tile::Shape kPartsTile{16, 64};

}  // namespace rocke::attention
