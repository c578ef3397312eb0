#include "lang/accesses.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

namespace rocke::lang {
namespace {

// Past these, two accesses are taken to meet, which costs a barrier.
constexpr int64_t kMostComparisons = 1 << 20;
constexpr int64_t kMostWork = 1 << 25;

int slots_of(const AccessSite& site) {
  return site.access.layout ? site.access.layout->slot_count()
                            : static_cast<int>(site.access.points.size());
}

// Calls visit(thread, coordinates less their unknowns) for each element, until it gives true.
template <class Visit>
bool any_element(const AccessSite& site, const Visit& visit) {
  const MemoryAccess& access = site.access;
  std::vector<int64_t> at(site.axes.size());
  for (int slot = 0; slot < slots_of(site); ++slot) {
    for (int thread = 0; thread < std::ssize(site.threads); ++thread) {
      if (!site.threads[thread]) continue;
      for (size_t axis = 0; axis < at.size(); ++axis)
        at[axis] = site.axes[axis].forms[access.layout ? 0 : slot]->at(thread);
      const tile::Coord within = access.layout ? access.layout->at(thread, slot) : tile::Coord{};
      for (const int side : {0, 1})
        if (access.tile_axes[side] >= 0) at[access.tile_axes[side]] += within[side];
      if (visit(thread, at)) return true;
    }
  }
  return false;
}

AffineAnalysis& with_origins_hidden(AffineAnalysis& affine, const Context& context) {
  for (const auto& [loop, places] : context.tile_places)
    for (const ir::ValueId place : places) affine.take_as_unknown(place);
  return affine;
}

// The results of reductions that are the same in all waves. One that stays within each wave is not,
// if its tile comes of the author's thread_id() or wave_id().
std::set<ir::ValueId> common_results(const ir::KernelDef& kernel, const Context& context) {
  std::set<ir::ValueId> own = context.own_values;
  for (size_t known = 0; !context.team_uniform.empty() && known != own.size();) {
    known = own.size();
    walk(kernel.body, [&](const ir::Op& op) {
      const auto is_own = [&](ir::ValueId value) { return own.contains(value); };
      if (op.regions.empty()) {
        if (std::ranges::any_of(op.operands, is_own))
          own.insert(op.results.begin(), op.results.end());
        return;
      }
      const size_t count = op.results.size();
      const bool parts = op.code == Opcode::For
                             ? std::any_of(op.operands.begin(), op.operands.begin() + 3, is_own)
                             : is_own(key_of(op));
      if (parts && op.code == Opcode::For) own.insert(key_of(op));
      for (size_t back = 1; back <= count; ++back) {
        const auto at = [&](const std::vector<ir::ValueId>& values) {
          return values[values.size() - back];
        };
        const ir::ValueId first =
            at(op.code == Opcode::If ? op.regions[0].ops.back().operands : op.operands);
        const bool carried = is_own(first) || is_own(at(op.regions.back().ops.back().operands));
        if (carried || parts) own.insert(at(op.results));
        for (const ir::Region& region : op.regions)
          if (carried && op.code != Opcode::If) own.insert(at(region.arguments));
      }
    });
  }
  std::set<ir::ValueId> common = context.team_uniform;
  std::erase_if(common, [&](ir::ValueId value) { return own.contains(value); });
  return common;
}

bool is_one_and_the_same_thread(const AccessSite& a, const AccessSite& b) {
  return a.threads == b.threads && std::ranges::count(a.threads, true) == 1;
}

}  // namespace

// The unknowns' part of the difference of two coordinates.
struct Accesses::Gap {
  Interval range{0, 0};
  int64_t period = 0;                             // it is a multiple of this,
  std::vector<std::pair<Interval, int64_t>> few;  // plus each of these times its factor

  void add(Interval values, int64_t factor) {
    if (factor == 0) return;
    range = range + values * factor;
    if (values.high - values.low < kMostComparisons)
      few.emplace_back(values, factor);
    else
      period = std::gcd(period, factor);
  }
};

ir::ValueId key_of(const ir::Op& control) {
  if (control.code == Opcode::If) return control.operands[0];
  return control.code == Opcode::For ? control.regions[0].arguments[0]
                                     : control.regions[0].ops.back().operands[0];
}

Accesses::Accesses(const ir::KernelDef& kernel, const Context& context)
    : context_(context),
      affine_(kernel, context.thread_count(), context.target().wave_size),
      uniformity_(with_origins_hidden(affine_, context), common_results(kernel, context)),
      used_(kernel.types.size()) {
  const MemoryAccess none{};
  const ir::Op nowhere{};
  collect(kernel.body, {none, nowhere, {}, std::vector(affine_.threads(), true), {}, false});
}

bool Accesses::is_divergent(const ir::Op& op) const {
  return !op.regions.empty() && context_.control_keys.contains(key_of(op)) &&
         uniformity_.control_of(op) != Varies::Never;
}

void Accesses::collect(const ir::Region& region, const AccessSite& around) {
  for (const ir::Op& op : region.ops) {
    const size_t first = sites_.size();
    for (const ir::ValueId operand : op.operands) used_[operand] = true;
    for (const ir::Region& inner : op.regions) {
      AccessSite inside = around;
      inside.divergent |= is_divergent(op);
      if (op.code != Opcode::If)
        inside.loops.push_back(&op);
      else if (is_divergent(op))
        affine_.keep_threads(inside.threads, op.operands[0], &inner == op.regions.data());
      else
        inside.sides.push_back(&inner);
      collect(inner, inside);
    }
    if (const MemoryAccess* access = context_.marked_by(op)) {
      AccessSite site{*access, op, around.loops, around.threads, around.sides, around.divergent};
      if (access->guard) affine_.keep_threads(site.threads, *access->guard, true);
      locate(site, access->points);
      join_axes(site);
      if (std::ranges::count(site.threads, true) > 0) sites_.push_back(std::move(site));
    }
    if (sites_.size() > first) spans_[&op] = {first, sites_.size() - first};
  }
}

std::span<const AccessSite> Accesses::in(const ir::Op& op) const {
  const auto found = spans_.find(&op);
  if (found == spans_.end()) return {};
  return std::span(sites_).subspan(found->second.first, found->second.second);
}

void Accesses::join_axes(AccessSite& site) {
  if (site.access.layout || site.access.points.size() != 1) return;
  std::vector<ir::ValueId> point = site.access.points[0];
  const auto division = [&](size_t axis, bool is_remainder) -> const Division* {
    const auto found = context_.divisions.find(point[axis]);
    return found != context_.divisions.end() && found->second.is_remainder == is_remainder
               ? &found->second
               : nullptr;
  };
  const auto same = [&](ir::ValueId a, ir::ValueId b) {
    return affine_.of_unknown(a) == affine_.of_unknown(b);
  };
  for (size_t pair = 0; pair < point.size() * point.size(); ++pair) {
    const size_t i = pair / point.size(), j = pair % point.size();
    const Division *quotient = division(i, false), *rest = division(j, true);
    if (!quotient || !rest || !same(quotient->a, rest->a) || !same(quotient->b, rest->b) ||
        uniformity_.of(rest->b) != Varies::Never || affine_.loop_of({rest->b}))
      continue;
    site.joins.emplace_back(i, j, affine_.of_unknown(rest->b));
    point[i] = rest->a;
    point.erase(point.begin() + static_cast<ptrdiff_t>(j));
    pair = 0;
  }
  if (site.joins.empty()) return;
  AccessSite joined = site;
  joined.axes.clear();
  locate(joined, {point});
  site.joined = std::make_shared<AccessSite>(std::move(joined));
}

void Accesses::locate(AccessSite& site, const std::vector<std::vector<ir::ValueId>>& points) {
  const MemoryAccess& access = site.access;
  for (size_t i = 0; !points.empty() && i < points[0].size(); ++i) {
    AccessSite::Axis axis{{}, {Interval::kUnbounded, -Interval::kUnbounded}};
    bool alike = true;
    for (const std::vector<ir::ValueId>& point : points) {
      const Affine& form = *axis.forms.emplace_back(&affine_.of(point[i]));
      const Interval known = affine_.range({{}, form.constant, form.by_thread});
      axis.known = {std::min(axis.known.low, known.low), std::max(axis.known.high, known.high)};
      axis.loose = std::gcd(axis.loose, form.stride());
      alike &= form.terms == axis.forms[0]->terms;
    }
    if (alike) axis.loose = 0;
    site.axes.push_back(std::move(axis));
  }
  for (const int side : {0, 1})
    if (access.layout && access.tile_axes[side] >= 0) {
      Interval& known = site.axes[access.tile_axes[side]].known;
      known = known + Interval{0, access.layout->shape()[side] - 1};
    }
}

// One of these holds between any two rounds.
std::vector<std::optional<Accesses::Step>> Accesses::steps_of(const ir::Op* loop) const {
  if (!loop || loop->regions.back().arguments.empty()) return {std::nullopt};
  if (const auto found = context_.tile_places.find(key_of(*loop));
      found != context_.tile_places.end()) {
    std::vector<std::optional<Step>> steps;
    for (const ir::ValueId place : found->second)
      for (const Interval by : {Interval{.high = -1}, Interval{.low = 1}})
        steps.emplace_back(Step{affine_.of_unknown(place), by});
    return steps;
  }
  const Unknown progress = AffineAnalysis::progress_of(*loop);
  if (uniformity_.of(progress) != Varies::Never) return {std::nullopt};
  return {Step{progress, {std::min<int64_t>(-affine_.range(progress).high, -1), -1}}};
}

Accesses::Gap Accesses::gap_of(const AccessSite::Axis& a, const AccessSite::Axis& b,
                               const ir::Op* loop, const std::optional<Step>& step) const {
  Gap gap;
  std::map<Unknown, std::array<int64_t, 2>> factors;
  for (const int side : {0, 1}) {
    const AccessSite::Axis& axis = side == 0 ? a : b;
    gap.add({}, axis.loose);
    if (axis.loose != 0) continue;
    for (const auto& [unknown, factor] : axis.forms[0]->terms) factors[unknown][side] = factor;
  }
  for (const auto& [unknown, factor] : factors) {
    const Interval range = affine_.range(unknown);
    const bool changes = loop && affine_.is_within(affine_.loop_of(unknown), *loop);
    if (!changes && uniformity_.of(unknown) == Varies::Never) {
      gap.add(range, factor[0] - factor[1]);
    } else if (factor[0] == factor[1]) {
      gap.add(step && step->first == unknown ? step->second : range + range * -1, factor[0]);
    } else {
      gap.add(range, factor[0]);
      gap.add(range, -factor[1]);
    }
  }
  return gap;
}

bool Accesses::elements_meet(const AccessSite& a, const AccessSite& b, std::vector<Gap> gaps,
                             By by) {
  // Each way in which the unknowns of few values can shift a against b.
  const int64_t elements = int64_t{affine_.threads()} * std::max(slots_of(a), slots_of(b));
  std::vector<std::vector<int64_t>> shifts = {std::vector<int64_t>(gaps.size())};
  for (size_t axis = 0; axis < gaps.size(); ++axis) {
    std::ranges::sort(gaps[axis].few, {}, [](const auto& each) { return std::abs(each.second); });
    for (const auto& [values, factor] : gaps[axis].few) {
      const int64_t count = values.high - values.low + 1;
      if (count * std::ssize(shifts) * elements > kMostComparisons ||
          std::abs(values.low) > kMostComparisons) {
        gaps[axis].period = std::gcd(gaps[axis].period, factor);
        continue;
      }
      for (const std::vector<int64_t>& shift : std::exchange(shifts, {}))
        for (int64_t value = values.low; value <= values.high; ++value)
          shifts.emplace_back(shift)[axis] += value * factor;
    }
  }
  if ((work_ += elements * (std::ssize(shifts) + 1)) > kMostWork) return true;

  // Two places that hash alike only count as meeting.
  const auto place = [&](const std::vector<int64_t>& at, const std::vector<int64_t>* shift) {
    uint64_t hash = 0;
    for (size_t axis = 0; axis < gaps.size(); ++axis) {
      auto x = static_cast<int64_t>(static_cast<uint64_t>(at[axis]) + (shift ? (*shift)[axis] : 0));
      if (const int64_t period = gaps[axis].period) x = (x % period + period) % period;
      hash = hash * 0x9E3779B97F4A7C15 + static_cast<uint64_t>(x);
    }
    return hash;
  };
  constexpr int kSeveral = -1;
  std::unordered_map<uint64_t, int> owners;
  any_element(b, [&](int thread, const std::vector<int64_t>& at) {
    int& owner = owners.try_emplace(place(at, nullptr), thread).first->second;
    if (owner != thread) owner = kSeveral;
    return false;
  });
  return any_element(a, [&](int thread, const std::vector<int64_t>& at) {
    return std::ranges::any_of(shifts, [&](const std::vector<int64_t>& shift) {
      const auto found = owners.find(place(at, &shift));
      return found != owners.end() && (by == By::AnyThreads || found->second != thread);
    });
  });
}

bool Accesses::may_meet(const AccessSite& earlier, const AccessSite& later, const ir::Op* loop,
                        By by) {
  const MemoryAccess &a = earlier.access, &b = later.access;
  if (a.timing != MemoryAccess::Timing::InOrder || b.timing != MemoryAccess::Timing::InOrder ||
      a.by_any_thread || b.by_any_thread)
    by = By::AnyThreads;
  if (by != By::AnyThreads && is_one_and_the_same_thread(earlier, later)) return false;
  if (a.kind == AccessKind::Fence || b.kind == AccessKind::Fence)
    return a.is_global() && b.is_global();
  if (context_.memory_of(a.object) != context_.memory_of(b.object)) return false;
  if (a.points.empty() || b.points.empty() || earlier.axes.size() != later.axes.size() ||
      context_.view_of(a.object) != context_.view_of(b.object))
    return by != By::TwoThreadsSurely;
  return axes_meet(earlier, later, loop, by) &&
         (!later.joined || earlier.joins != later.joins ||
          axes_meet(*earlier.joined, *later.joined, loop, by));
}

bool Accesses::axes_meet(const AccessSite& earlier, const AccessSite& later, const ir::Op* loop,
                         By by) {
  return std::ranges::any_of(steps_of(loop), [&](const std::optional<Step>& step) {
    std::vector<Gap> gaps;
    for (size_t axis = 0; axis < later.axes.size(); ++axis) {
      const AccessSite::Axis &first = earlier.axes[axis], &second = later.axes[axis];
      const Gap& gap = gaps.emplace_back(gap_of(first, second, loop, step));
      const Interval difference = gap.range + first.known + second.known * -1;
      if (difference.low > 0 || difference.high < 0) return false;
      if (by == By::TwoThreadsSurely && (gap.period != 0 || !gap.few.empty())) return false;
    }
    return elements_meet(earlier, later, std::move(gaps), by);
  });
}

}  // namespace rocke::lang
