// The gradients of what is added to the scores, and of the sinks. With ds = p (dout v' - delta),
// the gradient of a logit,
//
//   dbias = ds        dslope = -ds * distance        dsink = -exp(sink - lse) * delta
//
// each summed over the axes along which the term is broadcast, in a fixed order.
//
//   the backward pass's stats  ->  terms  ->  reduce, if workgroups share a sum
//   the backward pass's stats  ->  sinks
#pragma once

#include "kernels/attention/families.h"

namespace rocke::attention {

struct TermSpec : Spec {
  bool of_slopes = false;  // and not of the bias
  bool sums_queries = false, sums_keys = false;
  OptionalTensor gradient = {};
};

std::vector<Setting> settings_of(TermSpec& spec);

// What these kernels take after the arguments of arguments.h. The gradient's axes are [slot,
// sequence, head, query, key], and a summed one has one element. Each split has a slot, or with
// sums_keys one for each tile of keys.
Signature term_signature(const TermSpec& spec);

// A spec that cannot work is a ValueError.
Pass terms_pass(const TermSpec& spec, const Target& target);
ir::KernelDef build_terms(const TermSpec& spec, const Target& target);

inline constexpr int kSinkThreads = 512;
ir::KernelDef build_sink_terms(const TermSpec& spec, const Target& target);

}  // namespace rocke::attention
