#include "dispatch/ranker.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace rocke {

void Ranker::check() const {
  for (const Tree& tree : trees) {
    if (tree.empty()) fail("a tree is empty");
    for (size_t i = 0; i < tree.size(); ++i) {
      const Node& node = tree[i];
      if (node.feature < 0) continue;
      if (node.feature >= std::ssize(features) || node.above <= i + 1 || node.above >= tree.size())
        fail("a tree points outside itself");
    }
  }
}

bool Ranker::knows(const Call& call) const {
  if (general) return true;
  if (std::ranges::count(kinds, call_kind(call)) == 0) return false;
  return std::ranges::all_of(call_features(call), [&](const auto& size) {
    const auto range = ranges.find(size.first);
    return range != ranges.end() && 2 * size.second >= range->second.first &&
           size.second <= 2 * range->second.second;
  });
}

double Ranker::score(const Features& candidate) const {
  std::vector<double> values;
  for (const std::string& feature : features) {
    const auto found = candidate.find(feature);
    values.push_back(found == candidate.end() ? 0 : found->second);
  }
  const auto cost = candidate.find("cost_over_least");
  double total = corrects && cost != candidate.end() ? -std::log(cost->second) : 0;
  for (const Tree& tree : trees) {
    size_t at = 0;
    while (tree[at].feature >= 0)
      at = values[tree[at].feature] <= tree[at].value ? at + 1 : tree[at].above;
    total += tree[at].value;
  }
  return total;
}

void Ranker::reorder(const Call& call, const Machine& machine,
                     std::vector<Candidate>& ranking) const {
  // One that judges any call is not trusted to overrule a large difference.
  constexpr double kMostOverLeast = 1.4;
  const auto is_far = [&](const Candidate& each) {
    return general && each.estimate.seconds > kMostOverLeast * ranking[0].estimate.seconds;
  };
  const auto near = static_cast<size_t>(std::ranges::find_if(ranking, is_far) - ranking.begin());
  std::vector<std::pair<double, Candidate>> scored;
  for (const Features& each :
       candidate_features(call, machine, ranking, std::min(depth, near), !corrects))
    scored.emplace_back(-score(each), std::move(ranking[scored.size()]));
  std::ranges::stable_sort(scored, {}, &std::pair<double, Candidate>::first);
  for (size_t i = 0; i < scored.size(); ++i) ranking[i] = std::move(scored[i].second);
}

}  // namespace rocke
