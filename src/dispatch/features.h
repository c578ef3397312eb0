// What tuning knows a call by, and what a learned ranker sees of it. Nothing here is specific to an
// op. Each function takes a checked call, with its outputs.
#pragma once

#include <map>

#include "kernels/operation.h"

namespace rocke {

// Equal for calls that one kernel runs in the same time. Real options, options that are off, and
// leading axes of one element are left out.
std::string tuning_key(const Call& call);

// The call without its sizes: the width, contiguous axis and alignment of each essential tensor,
// and the flags that are on. A ranker judges only the kinds that it was trained on.
std::string call_kind(const Call& call);

// By name. One that is absent counts as 0.
using Features = std::map<std::string, double, std::less<>>;

// The last sizes of the essential tensors.
Features call_features(const Call& call);

// For each of the first `most` runnable candidates of a ranking: the call's features, the modelled
// cost, the words of the configuration, and how its launches fill the machine.
std::vector<Features> candidate_features(const Call& call, const Machine& machine,
                                         const std::vector<Candidate>& ranking, size_t most);

}  // namespace rocke
