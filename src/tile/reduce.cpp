#include "tile/reduce.h"

#include "support/numbers.h"
#include "tile/exchange.h"

namespace rocke::tile {
namespace {

// A balanced tree, which is shorter than a chain and rounds less.
Value combined(std::span<const Value> values, const Combine& combine) {
  if (values.size() == 1) return values[0];
  const Value first = combined(values.first(values.size() / 2), combine);
  return combine(first, combined(values.subspan(values.size() / 2), combine));
}

}  // namespace

Tile reduce_slots(const Tile& tile, int axis, const Combine& combine) {
  const Layout kept = tile.layout().collapsed(axis);
  Digits along = tile.layout().slots();
  std::erase_if(along, [&](const Digit& digit) { return digit.axis != axis || digit.step == 0; });
  const Tile ordered = tile.rearranged(Layout(tile.layout().threads(), along + kept.slots()), 1);
  const auto length = static_cast<size_t>(count(along));
  std::vector<Value> results;
  for (size_t first = 0; first < ordered.chunks().size(); first += length)
    results.push_back(combined(std::span(ordered.chunks()).subspan(first, length), combine));
  return {kept, std::move(results)};
}

Tile reduce_threads(const Team& team, Tile partial, const Layout& source, int axis,
                    const Combine& combine) {
  Digits threads;  // with the groups that are still apart numbered along the axis
  int groups = 1;
  int weight = 1;
  for (const Digit& digit : source.threads()) {
    int left = digit.size;
    if (digit.axis != axis || digit.step == 0) {
      threads.push_back(digit);
    } else {
      for (; left % 2 == 0 && is_power_of_two(weight) && weight < team.target().wave_size;
           left /= 2, weight *= 2) {
        partial = map(partial, [&](Value x) {
          const auto [one, other] = both_lanes(x, weight);
          return combine(one, other);
        });
        threads.push_back({2, 0, 0});
      }
      threads.push_back({left, axis, groups});
      groups *= left;
    }
    weight *= left;
  }
  if (groups == 1) return partial;
  const Layout& kept = partial.layout();
  const Tile apart(Layout(threads, kept.slots()), partial.chunks());
  const Layout together(kept.threads(), Digits{{groups, axis, 1}} + kept.slots());
  return reduce_slots(relayout(team, apart, together), axis, combine);
}

Tile reduce(const Team& team, const Tile& tile, int axis, const Combine& combine) {
  return reduce_threads(team, reduce_slots(tile, axis, combine), tile.layout(), axis, combine);
}

Value any_slot(const Tile& tile, const std::function<Value(Value)>& test) {
  Value found;
  for (int slot = 0; slot < tile.layout().slot_count(); ++slot) {
    const Value holds = test(tile.slots(slot, 1));
    found = found ? found | holds : holds;
  }
  return found;
}

Value any_lane(Value condition) {
  return convert(condition.builder->op(Opcode::Ballot, {condition}), DType::I1);
}

Value any_thread(const Team& team, Value condition) {
  const int lanes = team.target().wave_size;
  if (team.threads() == lanes) return any_lane(condition);
  const Tile by_wave(Layout({{lanes, 0, 0}, {team.threads() / lanes, 1, 1}}, {}),
                     {convert(any_lane(condition), DType::I32)});
  return any_lane(reduce(team, by_wave, 1, std::bit_or()).slots(0, 1) > 0);
}

}  // namespace rocke::tile
