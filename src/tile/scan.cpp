#include "tile/scan.h"

#include <algorithm>
#include <numeric>

#include "support/numbers.h"

namespace rocke::tile {
namespace {

constexpr int kLanesInARow = 16;  // of those that rotate_rows turns

enum class Holder : uint8_t { Slots, Lanes, Threads };

struct ScanDigit {
  Digit digit;
  Holder holder;
  int weight;  // in the thread's index
};

bool moves_along(const Digit& digit, int axis) { return digit.axis == axis && digit.step > 0; }

// The digits of the thread's index, lowest first, with one for each bit that names a lane.
std::vector<ScanDigit> thread_digits(const Layout& layout, int wave_size) {
  std::vector<ScanDigit> digits;
  int weight = 1;
  for (Digit digit : layout.threads()) {
    for (; digit.size % 2 == 0 && is_power_of_two(weight) && weight < wave_size; weight *= 2) {
      digits.push_back({{2, digit.axis, digit.step}, Holder::Lanes, weight});
      digit = {digit.size / 2, digit.axis, digit.step * 2};
    }
    if (digit.size > 1) digits.push_back({digit, Holder::Threads, weight});
    weight *= digit.size;
  }
  return digits;
}

// What comes before an element. It has no parts if that is nothing in every thread.
struct Prefix {
  ElementParts parts;
  Value exists;  // nothing if it does in every thread
};

class AxisScan {
 public:
  AxisScan(const Team& team, const Layout& layout, int axis, bool reverse,
           const CombineParts& combine)
      : team_(team),
        axis_(axis),
        reverse_(reverse),
        combine_(combine),
        threads_(thread_digits(layout, team.target().wave_size)) {
    std::vector<ScanDigit> all = threads_;
    for (const Digit& digit : layout.slots()) all.push_back({digit, Holder::Slots, 0});
    std::erase_if(all, [&](const ScanDigit& each) { return !moves_along(each.digit, axis); });
    std::ranges::sort(all, {}, [](const ScanDigit& each) { return each.digit.step; });
    for (const ScanDigit& each : all) {
      if (levels_.back().holder != each.holder) levels_.push_back({each.holder});
      levels_.back().digits.push_back(each);
      levels_.back().size *= each.digit.size;
    }
  }

  // They are a thread's elements, row by row, in the order of the scan.
  std::vector<ElementParts> inclusive(std::vector<ElementParts> items) const {
    const auto run = static_cast<size_t>(levels_[0].size);
    const std::vector<Prefix> before = before_runs(0, items);
    for (size_t i = 0; i < items.size(); ++i)
      items[i] = after(i % run == 0 ? before[i / run] : Prefix{items[i - 1]}, items[i]);
    return items;
  }

 private:
  struct Level {
    Holder holder;
    std::vector<ScanDigit> digits;
    int size = 1;
  };
  using Items = std::vector<ElementParts>;

  ElementParts after(const Prefix& prefix, const ElementParts& item) const {
    if (prefix.parts.empty()) return item;
    const ElementParts both = combine_(prefix.parts, item);
    return prefix.exists ? select_parts(prefix.exists, both, item) : both;
  }

  Prefix after(const Prefix& outer, const Prefix& inner) const {
    if (outer.parts.empty()) return inner;
    return {select_parts(inner.exists, after(outer, inner.parts), outer.parts),
            outer.exists ? outer.exists | inner.exists : Value()};
  }

  // This thread's place among those of a level, in the order of the scan.
  Value rank_in(const Level& level) const {
    Value rank = team_.builder().integer(0);
    int unit = 1;
    for (const ScanDigit& each : level.digits) {
      rank = rank + team_.thread() / each.weight % each.digit.size * unit;
      unit *= each.digit.size;
    }
    return reverse_ ? level.size - 1 - rank : rank;
  }

  // Whether a level's lanes are evenly spaced.
  static bool is_regular(const Level& level) {
    for (size_t i = 0; i < level.digits.size(); ++i)
      if (level.digits[i].weight != level.digits[0].weight << i) return false;
    return true;
  }

  // The item of the lane that has this rank, taken modulo the level's size.
  ElementParts from_rank(const Level& level, Value rank, const ElementParts& item) const {
    if (reverse_) rank = level.size - 1 - rank;
    Value lane = team_.thread() % team_.target().wave_size;
    if (is_regular(level)) {
      const int weight = level.digits[0].weight, mask = (level.size - 1) * weight;
      lane = (lane & ~mask) | (rank * weight & mask);
    } else {
      for (int i = 0; i < std::ssize(level.digits); ++i)
        lane = (lane & ~level.digits[i].weight) | (rank >> i & 1) * level.digits[i].weight;
    }
    return map_words(item, [&](Value x) { return x.builder->op(Opcode::Shuffle, {x, lane}); });
  }

  // The item of the lane `by` ranks back. A lane that has none gets any.
  ElementParts from_earlier(const Level& level, int by, const ElementParts& item) const {
    if (!is_regular(level) || level.size * level.digits[0].weight > kLanesInARow ||
        !team_.target().has(Feature::Amdgpu))
      return from_rank(level, rank_in(level) - by, item);
    const int lanes = by * level.digits[0].weight;
    // LLVM 22 would fold the move into a 64-bit integer multiply-add, which has no such form.
    const bool integers = std::ranges::any_of(item, [](Value x) { return x.type().is_integer(); });
    return map_words(item, [&](Value x) {
      x = x.builder->op(Opcode::RotateRows, {x}, {reverse_ ? kLanesInARow - lanes : lanes});
      return integers ? ir::pinned(x) : x;
    });
  }

  // Its lowest lanes go by doubling distances. On AMD those are the lanes of one row, whose moves
  // need no trip to the LDS unit. Each further bit then takes the total of its lower half.
  ElementParts scan_lanes(const Level& level, ElementParts item) const {
    Level low = level;
    while (team_.target().has(Feature::Amdgpu) && !low.digits.empty() &&
           low.digits.back().weight >= kLanesInARow) {
      low.digits.pop_back();
      low.size /= 2;
    }
    for (int by = 1; by < low.size; by *= 2)
      item = after({from_earlier(low, by, item), rank_in(low) >= by}, item);
    const Value rank = rank_in(level);
    for (int bit = low.size; bit < level.size; bit *= 2)
      item = after({from_rank(level, (rank & ~bit) | (bit - 1), item), (rank & bit) > 0}, item);
    return item;
  }

  std::vector<Prefix> before(size_t level, const Items& items) const {
    if (level == levels_.size()) return std::vector<Prefix>(items.size());
    const Holder holder = levels_[level].holder;
    if (holder == Holder::Lanes) return before_lanes(level, items);
    if (holder == Holder::Threads) return before_threads(level, items);
    const auto run = static_cast<size_t>(levels_[level].size);
    const std::vector<Prefix> outer = before_runs(level, items);
    std::vector<Prefix> result;
    for (size_t i = 0; i < items.size(); ++i)
      result.push_back(i % run == 0 ? outer[i / run] : Prefix{after(result.back(), items[i - 1])});
    return result;
  }

  std::vector<Prefix> before_runs(size_t level, const Items& items) const {
    const auto run = static_cast<size_t>(levels_[level].size);
    Items totals(items.size() / run);
    for (size_t i = 0; level + 1 < levels_.size() && i < totals.size(); ++i)
      totals[i] = combine_all(std::span(items).subspan(i * run, run), combine_);
    return before(level + 1, totals);
  }

  std::vector<Prefix> before_lanes(size_t index, const Items& items) const {
    const Level& level = levels_[index];
    std::vector<Prefix> result;
    Items totals(items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      const ElementParts so_far = scan_lanes(level, items[i]);
      result.push_back({from_earlier(level, 1, so_far), rank_in(level) > 0});
      if (index + 1 < levels_.size())
        totals[i] = from_rank(level, team_.builder().integer(level.size - 1), so_far);
    }
    const std::vector<Prefix> outer = before(index + 1, totals);
    for (size_t i = 0; i < items.size(); ++i) result[i] = after(outer[i], result[i]);
    return result;
  }

  // For each item, those of all the level's threads. The threads of lower levels hold copies.
  Items gathered(const Level& level, const Items& items) const {
    const int first = level.digits[0].digit.step;
    Digits apart, together;
    int rows = 1;
    for (const ScanDigit& each : threads_) {
      const Digit& digit = each.digit;
      const Digit copies{digit.size, 0, 0};
      if (digit.step == 0 || (digit.axis == axis_ && digit.step < first * level.size)) {
        const bool own = digit.step >= first;
        apart.push_back(own ? Digit{digit.size, 1, digit.step / first} : copies);
        together.push_back(copies);
      } else {
        apart.push_back({digit.size, 0, rows});
        together.push_back(apart.back());
        rows *= digit.size;
      }
    }
    const Digit slots{static_cast<int>(items.size()), 0, rows};
    return relayout(team_, Zipped{{apart, {slots}}, items}, {together, {{level.size, 1, 1}, slots}})
        .slots;
  }

  std::vector<Prefix> before_threads(size_t index, const Items& items) const {
    const Level& level = levels_[index];
    const Items all = gathered(level, items);
    const Value rank = rank_in(level);
    std::vector<Prefix> result;
    Items totals;
    for (size_t i = 0; i < items.size(); ++i) {
      const auto member = [&](int j) {
        return all[i * level.size + (reverse_ ? level.size - 1 - j : j)];
      };
      ElementParts total = member(0), own = total;
      for (int j = 1; j < level.size; ++j) {
        if (j > 1) own = select_parts(rank >= j, total, own);
        total = combine_(total, member(j));
      }
      result.push_back({own, rank > 0});
      totals.push_back(total);
    }
    const std::vector<Prefix> outer = before(index + 1, totals);
    for (size_t i = 0; i < items.size(); ++i) result[i] = after(outer[i], result[i]);
    return result;
  }

  const Team& team_;
  int axis_;
  bool reverse_;
  const CombineParts& combine_;
  std::vector<ScanDigit> threads_;
  std::vector<Level> levels_{{Holder::Slots}};
};

}  // namespace

Zipped scan(const Team& team, const Zipped& tiles, int axis, bool reverse,
            const CombineParts& combine) {
  Digits along, across;
  for (const Digit& digit : tiles.layout.slots())
    if (digit.step > 0) (digit.axis == axis ? along : across).push_back(digit);
  std::ranges::sort(along, {}, &Digit::step);
  Zipped rows = reordered(tiles, along + across);
  if (reverse) std::ranges::reverse(rows.slots);
  rows.slots = AxisScan(team, tiles.layout, axis, reverse, combine).inclusive(rows.slots);
  if (reverse) std::ranges::reverse(rows.slots);
  return reordered(rows, tiles.layout.slots());
}

Layout layout_for_scan(const Layout& like, int axis, int run, int wave_size) {
  std::vector<ScanDigit> digits = thread_digits(like, wave_size);
  int held = 1, shortest = like.shape()[axis];
  Digits across;
  for (const Digit& digit : like.slots()) {
    if (moves_along(digit, axis))
      held *= digit.size;
    else
      across.push_back(digit);
  }
  for (const ScanDigit& each : digits)
    if (moves_along(each.digit, axis)) shortest = std::min(shortest, each.digit.step);
  // Where neighbouring lanes lie along the other axis, no access gains by short runs on this one.
  const bool is_inner = moves_along(digits[0].digit, axis);
  run = is_inner ? std::gcd(held, std::lcm(run, shortest)) : held;

  int step = run;
  Digit repeats{};
  for (const Holder holder : {Holder::Lanes, Holder::Threads}) {
    for (ScanDigit& each : digits) {
      if (each.holder != holder || !moves_along(each.digit, axis)) continue;
      each.digit.step = step;
      step *= each.digit.size;
    }
    if (holder != Holder::Lanes) continue;
    repeats = {held / run, axis, step};
    step *= repeats.size;
  }
  Digits threads;
  for (const ScanDigit& each : digits) threads.push_back(each.digit);
  const Digits along = {{run, axis, 1}, repeats};
  return {threads, is_inner ? along + across : across + along};
}

}  // namespace rocke::tile
