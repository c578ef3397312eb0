#include "lang/layout_inference.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <ranges>
#include <set>
#include <utility>

namespace rocke::lang {
namespace {

// Of a use's weight, the part that it costs if only the order of a thread's slots differs.
constexpr int64_t kPartForSlotOrder = 1024;
// The search ends after so many looks at a use. Any layouts give a right kernel.
constexpr int64_t kMostLooksAtUses = 1 << 17;

class LayoutSearch {
 public:
  LayoutSearch(std::vector<Layout> sites, const std::vector<LayoutUse>& uses)
      : sites_(std::move(sites)), uses_(uses), uses_of_(sites_.size()) {
    for (size_t i = 0; i < uses.size(); ++i) {
      for (const int site : std::set{uses[i].has.tie.site, uses[i].needs.tie.site})
        if (site >= 0) uses_of_[site].push_back(i);
      costs_.push_back(cost_of(uses[i]));
    }
  }

  std::vector<Layout> run() && {
    std::vector<size_t> heaviest_first(uses_.size());
    std::iota(heaviest_first.begin(), heaviest_first.end(), 0);
    std::ranges::sort(heaviest_first, {}, [&](size_t i) { return std::pair(-uses_[i].weight, i); });
    for (bool improved = true; improved;) {
      improved = false;
      for (const size_t use : heaviest_first)
        for (const End end : {End::Has, End::Needs})
          if (costs_[use] > 0 && looks_ < kMostLooksAtUses)
            if (const std::optional<Move> move = mending(uses_[use], end))
              improved |= try_spreading(*move);
    }
    return std::move(sites_);
  }

 private:
  enum class End : uint8_t { Has, Needs };
  struct Move {
    int site;
    Layout layout;
  };

  // The move of that end's site which gives it the layout of the other end.
  std::optional<Move> mending(const LayoutUse& use, End end) const {
    const LayoutTie& tie = (end == End::Has ? use.has : use.needs).tie;
    if (!tie.is_free() || (use.is_preference && end == End::Needs)) return std::nullopt;
    std::optional<Layout> layout = resolved(end == End::Has ? use.needs : use.has, sites_);
    for (const auto& rule : std::views::reverse(tie.rules))
      layout = layout && rule->backward ? rule->backward(*layout) : std::nullopt;
    if (!layout || layout->shape() != sites_[tie.site].shape() || layout->slot_count() > kMostSlots)
      return std::nullopt;
    return Move{tie.site, std::move(*layout)};
  }

  int64_t cost_of(const LayoutUse& use) {
    ++looks_;
    const std::optional<Layout> has = resolved(use.has, sites_);
    const std::optional<Layout> needs = resolved(use.needs, sites_);
    if (has && needs && has->threads() == needs->threads())
      return has == needs ? 0 : 1 + use.weight / kPartForSlotOrder;
    // A slice can be picked from more layouts than the one that its rule asks for.
    const std::optional<Move> back = mending(use, End::Needs);
    return back && back->layout.threads() == sites_[back->site].threads() ? 0 : use.weight;
  }

  // Gives the move that undoes it, and adds what it saves to `gain`.
  Move make(Move move, int64_t& gain) {
    std::swap(sites_[move.site], move.layout);
    for (const size_t use : uses_of_[move.site]) {
      const int64_t cost = cost_of(uses_[use]);
      gain += std::exchange(costs_[use], cost) - cost;
    }
    return move;
  }

  // One move may break more than it mends until its neighbours follow. So they do, each once and
  // along the heaviest use first, and the moves are kept up to the point of the greatest gain.
  bool try_spreading(Move first) {
    std::vector<Move> undoing;
    std::set<int> moved;
    std::priority_queue<std::pair<int64_t, size_t>> broken;
    int64_t gain = 0, best = 0;
    size_t kept = 0;
    const auto take = [&](Move move) {
      const int site = move.site;
      if (!moved.insert(site).second) return;
      undoing.push_back(make(std::move(move), gain));
      if (gain > best) {
        best = gain;
        kept = undoing.size();
      }
      for (const size_t use : uses_of_[site])
        if (costs_[use] > 0) broken.emplace(costs_[use], use);
    };
    take(std::move(first));
    while (!broken.empty()) {
      const size_t use = broken.top().second;
      broken.pop();
      for (const End end : {End::Has, End::Needs})
        if (auto move = costs_[use] > 0 ? mending(uses_[use], end) : std::nullopt)
          take(std::move(*move));
    }
    for (; undoing.size() > kept; undoing.pop_back()) make(std::move(undoing.back()), gain);
    return kept > 0;
  }

  std::vector<Layout> sites_;
  const std::vector<LayoutUse>& uses_;
  std::vector<std::vector<size_t>> uses_of_;  // by site
  std::vector<int64_t> costs_;                // by use
  int64_t looks_ = 0;
};

}  // namespace

std::vector<Layout> infer_layouts(std::vector<Layout> sites, const std::vector<LayoutUse>& uses) {
  return LayoutSearch(std::move(sites), uses).run();
}

std::optional<Layout> resolved(const TiedLayout& layout, const std::vector<Layout>& sites) {
  if (!layout.tie.is_free()) return static_cast<const Layout&>(layout);
  std::optional<Layout> result = sites[layout.tie.site];
  for (const auto& rule : layout.tie.rules)
    if (result) result = rule->forward(*result);
  return result;
}

}  // namespace rocke::lang
