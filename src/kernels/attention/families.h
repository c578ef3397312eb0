// The kernels of attention. Each takes the arguments of arguments.h.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

inline constexpr int kListThreads = 256;  // of the kernel that lists a paged pass's jobs
inline constexpr int kRowThreads = 256;   // of the append and seen kernels

// What a launch needs to know of the forward or the backward kernel.
struct Pass {
  Side side;
  int parts;  // the jobs of a tile and a split
  int block_size;
  std::vector<Mapped> maps;
};

// A spec that cannot work is a ValueError.
Pass forward_pass(const Spec& spec, const Target& target);
Pass decode_pass(const Spec& spec, const Target& target);
// The most of the decode kernel's that should share a compute unit.
inline int decode_workgroups(const Config& config) { return std::max(8 / config.slices, 1); }
// Why the decode kernel cannot take these tensors; empty if it can.
std::string decode_obstacle(const Spec& spec, const Target& target);

// The forward pass. Lists and seen come before it, for a block mask and for a cache with a bias.
// The merge follows it if the keys are split.
ir::KernelDef build_forward(const Spec& spec, const Target& target);
ir::KernelDef build_decode(const Spec& spec, const Target& target);
ir::KernelDef build_job_list(const Spec& spec, const Target& target);
ir::KernelDef build_lists(const Spec& spec, const Target& target);
ir::KernelDef build_seen(const Spec& spec, const Target& target);
ir::KernelDef build_merge(const Spec& spec, const Target& target);

ir::KernelDef build_append(const Spec& spec, const Target& target);

}  // namespace rocke::attention
