#include "tile/reduce.h"

#include "support/numbers.h"
#include "tile/exchange.h"

namespace rocke::tile {
namespace {

CombineParts on_one_part(const Combine& combine) {
  return [&combine](const ElementParts& a, const ElementParts& b) {
    return ElementParts{combine(a[0], b[0])};
  };
}

// A chain of an odd length takes its elements two at a time, and so do the chains' results.
ElementParts combine_in_threes(std::span<const ElementParts> elements,
                               const CombineParts& combine) {
  constexpr size_t kChain = 17;
  std::vector<ElementParts> chains;
  for (size_t i = 0; i < elements.size(); ++i) {
    if (i % kChain == 0)
      chains.push_back(elements[i]);
    else
      chains.back() = combine(chains.back(), elements[i]);
  }
  return chains.size() == 1 ? chains[0] : combine_in_threes(chains, combine);
}

Zipped reduce_own_slots(const Zipped& tiles, int axis, const CombineParts& combine,
                        decltype(&combine_all) order = combine_all) {
  Zipped result{tiles.layout.collapsed(axis), {}};
  Digits along = tiles.layout.slots();
  std::erase_if(along, [&](const Digit& digit) { return digit.axis != axis || digit.step == 0; });
  const Zipped ordered = reordered(tiles, along + result.layout.slots());
  const auto length = static_cast<size_t>(count(along));
  for (size_t first = 0; first < ordered.slots.size(); first += length)
    result.slots.push_back(order(std::span(ordered.slots).subspan(first, length), combine));
  return result;
}

ElementParts combine_lanes(const Team& team, const ElementParts& own, int bit,
                           const CombineParts& combine) {
  if (own.size() == 1) {
    const auto [one, other] = both_lanes(own[0], bit);
    return combine({one}, {other});
  }
  // A function of several parts is seldom symmetric in its rounding or in how it breaks ties. Both
  // lanes give it the same order, and so get the same answer.
  const ElementParts other = map_words(own, [&](Value word) { return exchange(word, bit); });
  const Value lower = equal(team.thread() & bit, 0);
  const ElementParts first = select_parts(lower, own, other);
  return combine(first, select_parts(lower, other, own));
}

}  // namespace

Zipped reduce_threads(const Team& team, Zipped partial, const Layout& source, int axis,
                      const CombineParts& combine) {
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
        for (ElementParts& parts : partial.slots)
          parts = combine_lanes(team, parts, weight, combine);
        threads.push_back({2, 0, 0});
      }
      threads.push_back({left, axis, groups});
      groups *= left;
    }
    weight *= left;
  }
  if (groups == 1) return partial;
  const Layout kept = partial.layout;
  partial.layout = Layout(threads, kept.slots());
  const Layout together(kept.threads(), Digits{{groups, axis, 1}} + kept.slots());
  return reduce_own_slots(relayout(team, partial, together), axis, combine);
}

Tile reduce_slots(const Tile& tile, int axis, const Combine& combine) {
  return reduce_own_slots(zip({tile}), axis, on_one_part(combine)).part(0);
}

Tile reduce_threads(const Team& team, Tile partial, const Layout& source, int axis,
                    const Combine& combine) {
  return reduce_threads(team, zip({std::move(partial)}), source, axis, on_one_part(combine))
      .part(0);
}

Zipped reduce(const Team& team, const Zipped& tiles, int axis, const CombineParts& combine) {
  return reduce_threads(team, reduce_own_slots(tiles, axis, combine), tiles.layout, axis, combine);
}

Tile reduce(const Team& team, const Tile& tile, int axis, const Combine& combine) {
  return reduce(team, zip({tile}), axis, on_one_part(combine)).part(0);
}

Tile reduce_in_threes(const Team& team, const Tile& tile, int axis, const Combine& combine) {
  if (!team.target().has(Feature::Amdgpu)) return reduce(team, tile, axis, combine);
  const Zipped own = reduce_own_slots(zip({tile}), axis, on_one_part(combine), combine_in_threes);
  return reduce_threads(team, own.part(0), tile.layout(), axis, combine);
}

Value reduce_lanes(Value own, int lanes, const Combine& combine) {
  for (int bit = 1; bit < lanes; bit *= 2) {
    const auto [one, other] = both_lanes(own, bit);
    own = combine(one, other);
  }
  return own;
}

// Each lane takes one wave's part, which is quicker than for each to take all.
Value reduce_team(const Team& team, Value own, const Combine& combine) {
  const int lanes = team.target().wave_size, waves = team.threads() / lanes;
  own = reduce_lanes(own, lanes, combine);
  if (waves == 1) return own;
  const Tile by_wave(Layout({{lanes, 0, 0}, {waves, 1, 1}}, {}), {own});
  const Layout by_lane({{waves, 1, 1}, {lanes, 0, 0}}, {});
  return reduce_lanes(relayout(team, by_wave, by_lane).slots(0, 1), waves, combine);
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
