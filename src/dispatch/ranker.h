// A learned ranking of an op's candidates: boosted trees, trained by LightGBM on tuning results.
#pragma once

#include "dispatch/features.h"

namespace rocke {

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

  // A ValueError if a tree points outside itself or the features.
  void check() const;
  // Whether the call is of a kind that it was trained on, and within twice the sizes.
  bool knows(const Call& call) const;
  // Higher is faster.
  double score(const Features& candidate) const;
  void reorder(const Call& call, const Machine& machine, std::vector<Candidate>& ranking) const;
};

}  // namespace rocke
