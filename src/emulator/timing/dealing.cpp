#include "emulator/timing/dealing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <queue>
#include <utility>

namespace rocke::emu {
namespace {

// Only the last rounds are dealt one by one. Before them every place is taken.
constexpr uint64_t kRoundsDealt = 24, kMostDealt = 1 << 16;
constexpr size_t kLevelsOfLoad = 8;

// At some time, `units` compute units go from one count of resident workgroups to another.
struct Change {
  double time;
  int from, to, units;
};

template <class T>
using EarliestFirst = std::priority_queue<T, std::vector<T>, std::greater<>>;

double nearest(std::span<const WorkgroupLength> lengths, uint64_t number) {
  auto after = std::ranges::lower_bound(lengths, number, {}, &WorkgroupLength::number);
  if (after != lengths.end() && after->number == number) return after->cycles;
  const auto is_typical = &WorkgroupLength::typical;
  const auto before =
      std::ranges::find_if(std::reverse_iterator(after), lengths.rend(), is_typical);
  after = std::ranges::find_if(after, lengths.end(), is_typical);
  const bool earlier = after == lengths.end() || (before != lengths.rend() &&
                                                  number - before->number < after->number - number);
  return earlier ? before->cycles : after->cycles;
}

double mean_before(std::span<const WorkgroupLength> lengths, uint64_t number) {
  double sum = 0, count = 0;
  for (const WorkgroupLength& length : lengths) {
    if (count > 0 && length.number >= number) break;
    if (!length.typical) continue;
    sum += length.cycles;
    ++count;
  }
  return sum / count;
}

void deal_to_die(const Gpu& gpu, int die, uint64_t workgroups,
                 std::span<const WorkgroupLength> lengths, std::span<const double> slowdown,
                 std::vector<Change>& changes) {
  const int units = (gpu.units + gpu.dies - 1 - die) / gpu.dies;
  const auto most = static_cast<int>(slowdown.size());
  const uint64_t count = (workgroups + gpu.dies - 1 - die) / gpu.dies;
  const auto places = static_cast<uint64_t>(units) * most;
  const uint64_t rounds = std::clamp<uint64_t>(kMostDealt / gpu.dies / places, 2, kRoundsDealt);
  const uint64_t early_rounds = std::max(count / places, rounds) - rounds;
  uint64_t next = early_rounds * places;
  const uint64_t first_dealt = next * gpu.dies;
  const double round = slowdown.back() * mean_before(lengths, first_dealt);
  const double start = static_cast<double>(early_rounds) * round;
  changes.push_back({0, 0, most, units});
  changes.push_back({start, most, 0, units});

  // The workgroups of a unit all advance at one pace, so each is known by where it will end.
  struct Unit {
    EarliestFirst<double> ends;
    double progress = 0;
  };
  std::vector<Unit> all(units);
  const auto take = [&](Unit& unit) {
    if (next < count) unit.ends.push(unit.progress + nearest(lengths, next++ * gpu.dies + die));
  };
  EarliestFirst<std::pair<double, int>> finishes;
  const auto go_on = [&](int index, double now, int had) {
    const Unit& unit = all[index];
    const auto has = static_cast<int>(unit.ends.size());
    if (has != had) changes.push_back({now, had, has, 1});
    if (has > 0)
      finishes.emplace(now + (unit.ends.top() - unit.progress) * slowdown[has - 1], index);
  };
  for (uint64_t place = 0; place < places; ++place) take(all[place % units]);
  for (int index = 0; index < units; ++index) go_on(index, start, 0);
  double end = start;
  while (!finishes.empty()) {
    const auto [now, index] = finishes.top();
    end = now;
    finishes.pop();
    Unit& unit = all[index];
    const auto had = static_cast<int>(unit.ends.size());
    unit.progress = unit.ends.top();
    unit.ends.pop();
    take(unit);
    go_on(index, now, had);
  }

  // One of the early rounds may outlast all the others.
  double last = end;
  for (const WorkgroupLength& length : lengths) {
    if (length.number >= first_dealt || std::cmp_not_equal(length.number % gpu.dies, die)) continue;
    const uint64_t rounds_before = length.number / gpu.dies / places;
    last = std::max(last, static_cast<double>(rounds_before) * round + length.cycles);
  }
  changes.push_back({end, 0, 1, 1});
  changes.push_back({last, 1, 0, 1});
}

}  // namespace

std::vector<Stretch> deal_workgroups(const Gpu& gpu, uint64_t workgroups,
                                     std::span<const WorkgroupLength> lengths,
                                     std::span<const double> slowdown) {
  std::vector<Change> changes;
  for (int die = 0; die < gpu.dies && static_cast<uint64_t>(die) < workgroups; ++die) {
    std::vector<WorkgroupLength> own;
    for (const WorkgroupLength& length : lengths)
      if (length.number % gpu.dies == static_cast<uint64_t>(die)) own.push_back(length);
    // A handful would make one die seem far busier than the others by chance.
    constexpr size_t kEnough = 8;
    const bool known =
        own.size() >= kEnough ||
        (lengths.size() == workgroups && std::ranges::any_of(own, &WorkgroupLength::typical));
    deal_to_die(gpu, die, workgroups, known ? own : lengths, slowdown, changes);
  }
  std::ranges::stable_sort(changes, {}, &Change::time);

  const auto pace = [&](size_t resident) {
    return static_cast<double>(resident) / slowdown[resident - 1];
  };
  std::array<Stretch, kLevelsOfLoad + 1> levels{};
  std::vector<int> units_with(slowdown.size() + 1);
  double before = 0;
  for (const Change& change : changes) {
    if (const double cycles = change.time - std::exchange(before, change.time); cycles > 0) {
      double rate = 0, busy = 0, fullest = 0;
      for (size_t resident = 1; resident < units_with.size(); ++resident) {
        rate += units_with[resident] * pace(resident);
        busy += units_with[resident];
        if (units_with[resident] > 0) fullest = static_cast<double>(resident);
      }
      const double load = std::min(rate / gpu.units / pace(slowdown.size()), 1.0);
      Stretch& level = levels[std::lround(load * kLevelsOfLoad)];
      level.cycles += cycles;
      level.work += cycles * rate;
      level.units += cycles * busy;
      level.resident += cycles * fullest;
    }
    units_with[change.from] -= change.units;
    units_with[change.to] += change.units;
  }

  std::vector<Stretch> stretches;
  for (const auto& [cycles, work, units, resident] : levels)
    if (work > 0) stretches.push_back({cycles, work, units / cycles, resident / cycles});
  return stretches;
}

}  // namespace rocke::emu
