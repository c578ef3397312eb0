// The kernels of attention. Each takes the arguments of arguments.h.
#pragma once

#include "kernels/attention/spec.h"

namespace rocke::attention {

inline constexpr int kMergeThreads = 128;
inline constexpr int kRowThreads = 256;  // of the append, seen and stats kernels

// The forward pass. Lists and seen come before it, for a block mask and for a cache with a bias.
// The merge follows it if the keys are split.
ir::KernelDef build_forward(const Spec& spec, const Target& target);
ir::KernelDef build_lists(const Spec& spec, const Target& target);
ir::KernelDef build_seen(const Spec& spec, const Target& target);
ir::KernelDef build_merge(const Spec& spec, const Target& target);

// The backward pass: Stats, then dq, then dk and dv. The fused pass gives those two, and sums that
// build_dq's kernel finishes.
ir::KernelDef build_stats(const Spec& spec, const Target& target);
ir::KernelDef build_backward(const Spec& spec, const Target& target);
ir::KernelDef build_dq(const Spec& spec, const Target& target);

ir::KernelDef build_append(const Spec& spec, const Target& target);

}  // namespace rocke::attention
