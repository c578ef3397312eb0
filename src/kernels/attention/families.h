// The kernels of attention. Each takes the arguments of arguments.h.
#pragma once

#include "kernels/attention/spec.h"
#include "kernels/operation.h"

namespace rocke {

const Family& attention_family();
// Lists the tiles of keys that a block mask leaves to each tile of queries. One wave a tile.
const Family& attention_lists_family();
// Marks the slots of a cache that a bias leaves to some query. A thread for each slot and KV head.
const Family& attention_seen_family();
// Merges the splits of the keys. A workgroup for each token and head.
const Family& attention_merge_family();
// Writes new keys and values to their pages. A workgroup for each token.
const Family& attention_append_family();
// The backward pass: Stats, then dq, then dk and dv. The fused pass gives those two and sums for
// dq.
const Family& attention_stats_family();
const Family& attention_backward_family();
const Family& attention_dq_family();

namespace attention {

inline constexpr int kMergeThreads = 128;
inline constexpr int kRowThreads = 256;  // of the append, seen and stats kernels

ir::KernelDef build_forward(const Spec& spec, const Target& target);
ir::KernelDef build_lists(const Spec& spec, const Target& target);
ir::KernelDef build_seen(const Spec& spec, const Target& target);
ir::KernelDef build_merge(const Spec& spec, const Target& target);
ir::KernelDef build_append(const Spec& spec, const Target& target);
ir::KernelDef build_stats(const Spec& spec, const Target& target);
ir::KernelDef build_backward(const Spec& spec, const Target& target);
ir::KernelDef build_dq(const Spec& spec, const Target& target);

// "attention_bf16_d128_256x64"
std::string kernel_name(std::string_view stem, const Spec& spec);

}  // namespace attention
}  // namespace rocke
