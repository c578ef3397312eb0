// A learned ranking of an op's candidates: boosted trees, trained by LightGBM on tuning results.
#pragma once

#include <map>

#include "kernels/operation.h"

namespace rocke {

// What tuning knows a call by, and what a learned ranker sees of it. Nothing here is specific to an
// op. Each function takes a checked call, with its outputs.
//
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

// For each of the first `most` runnable candidates of a ranking: the call's features, the form of
// its tensors, the modelled cost, the words of the configuration, and the work that it states. With
// `planned`, also its launches as they are planned, which takes a hundred times as long.
std::vector<Features> candidate_features(const Call& call, const Machine& machine,
                                         const std::vector<Candidate>& ranking, size_t most,
                                         bool planned = false);

struct Ranker {
  // A leaf has no feature, and its value is a score. A branch goes to the next node if its feature
  // is at most its value, and else to the later node `above`.
  struct Node {
    int feature = -1;
    double value = 0;
    size_t above = 0;
  };
  using Tree = std::vector<Node>;

  std::string op, arch;
  bool measured = false;
  size_t depth = 0;  // how many of the estimator's best it chooses among
  std::vector<std::string> kinds;
  std::map<std::string, std::pair<double, double>> ranges;  // of the sizes that it has seen
  std::vector<std::string> features;
  std::vector<Tree> trees;
  // The trees give the logarithm of the estimate over the true time, and not a whole score.
  bool corrects = false;
  bool general = false;  // it judges calls of any kind and size

  // A ValueError if a tree points outside itself or the features.
  void check() const;
  // Whether the call is of a kind that it was trained on, and within twice the sizes.
  bool knows(const Call& call) const;
  // Higher is faster.
  double score(const Features& candidate) const;
  void reorder(const Call& call, const Machine& machine, std::vector<Candidate>& ranking) const;
};

}  // namespace rocke
