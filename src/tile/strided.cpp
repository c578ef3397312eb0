#include "tile/strided.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/numbers.h"
#include "tile/shared_layout.h"

namespace rocke::tile {
namespace {

// The digits of an element's number, least significant first.
using Radices = std::vector<Strided::Axis>;

Radices radices_of(const Strided& view) {
  Radices radices;
  for (auto axis = view.axes.rbegin(); axis != view.axes.rend(); ++axis) {
    if (axis->size == 1) continue;
    if (!radices.empty() && radices.back().stride * radices.back().size == axis->stride)
      radices.back().size *= axis->size;
    else
      radices.push_back(*axis);
  }
  return radices;
}

Radices radices_of(const Digits& digits, Shape shape) {
  Radices radices;
  for (const Digit& digit : digits)
    radices.push_back({digit.size, digit.step * (digit.axis == 0 ? shape[1] : 1)});
  return radices;
}

// Rewrites a digit that moves in the numbers of the `from`s to move in those of the `to`s.
struct Rewrite {
  int size, from, to, axis = 0;
};

// Nothing if a digit is not made of whole digits of the rules.
std::optional<Digits> rewritten(const Radices& digits, const std::vector<Rewrite>& rules) {
  Digits result;
  for (auto [size, step] : digits) {
    if (step == 0) result.push_back({size, 0, 0});
    while (step != 0 && size > 1) {
      const auto rule = std::ranges::find_if(rules, [step = step](const Rewrite& each) {
        return each.from > 0 && step % each.from == 0 && step / each.from < each.size;
      });
      if (rule == rules.end() || rule->to < 0) return std::nullopt;
      const int unit = step / rule->from;
      const int taken = std::min(size, rule->size / unit);
      if (rule->size % (unit * taken) != 0 || size % taken != 0) return std::nullopt;
      result.push_back({taken, rule->axis, unit * rule->to});
      size /= taken;
      step *= taken;
    }
  }
  return result;
}

// The rules from the result's numbers to the source's, or with `forward`, the other way.
std::vector<Rewrite> rules_of(const Strided& view, bool forward) {
  std::vector<Rewrite> rules;
  int weight = 1;
  for (const auto [size, stride] : radices_of(view)) {
    rules.push_back(forward ? Rewrite{size, stride, weight} : Rewrite{size, weight, stride});
    weight *= size;
  }
  return rules;
}

std::optional<Digits> carried_over(const Digits& digits, Shape from,
                                   const std::vector<Rewrite>& rules, Shape to) {
  const std::optional<Digits> flat = rewritten(radices_of(digits, from), rules);
  if (!flat) return std::nullopt;
  return rewritten(radices_of(*flat, {0, 1}), {{to[1], 1, 1, 1}, {to[0], to[1], 1, 0}});
}

// The slots that fill the gaps between these digits, along `inner` first.
std::optional<Digits> gaps_in(Digits digits, Shape shape, int inner) {
  std::ranges::sort(digits, {}, &Digit::step);
  Digits gaps;
  for (const int axis : {inner, 1 - inner}) {
    int covered = 1;
    for (const Digit& digit : digits + Digits{{1, axis, shape[axis]}}) {
      if (digit.axis != axis || digit.step == 0) continue;
      if (digit.step % covered != 0) return std::nullopt;
      gaps.push_back({digit.step / covered, axis, covered});
      covered = digit.step * digit.size;
    }
  }
  return gaps;
}

std::optional<Layout> carried_over(const Layout& layout, const std::vector<Rewrite>& rules,
                                   Shape shape) {
  const auto threads = carried_over(layout.threads(), layout.shape(), rules, shape);
  if (!threads) return std::nullopt;
  Digits slots = carried_over(layout.slots(), layout.shape(), rules, shape).value_or(Digits());
  std::erase_if(slots, [](const Digit& digit) { return digit.step == 0; });
  const auto gaps = gaps_in(*threads, shape, slots.empty() ? 1 : slots[0].axis);
  if (!gaps) return std::nullopt;
  // Some instructions need the slots in their order.
  const auto rest = gaps_in(*threads + slots, shape, 1);
  return Layout(*threads, rest && count(*rest) == 1 ? slots : *gaps);
}

int number_of(Coord at, Shape shape) { return at[0] * shape[1] + at[1]; }

// The slot of `source` that each slot of `result` is, in every thread.
std::optional<std::vector<int>> source_slots(const Strided& view, const Layout& source,
                                             const Layout& result) {
  const Shape shape = source.shape();
  const std::optional<Layout> needed = source_layout(view, result, shape);
  if (!needed || needed->threads() != source.threads()) return std::nullopt;
  std::vector<int> slots;
  for (int slot = 0, total = result.slot_count(); slot < total; ++slot) {
    const int number = view.at(number_of(place(result.slots(), slot), result.shape()));
    slots.push_back(source.slot_at({number / shape[1], number % shape[1]}));
  }
  return slots;
}

// The runs in which a layout can move the elements of a view, and the number at which each starts.
struct ViewRuns {
  Layout layout;
  int width;
  std::vector<Value> starts;
};

ViewRuns runs_of(const Team& team, const Strided& view, const Layout& layout, int most) {
  const Radices radices = radices_of(view);
  int width = std::gcd(layout.run_length(1, most), view.origin);
  for (size_t i = 0; i < radices.size(); ++i)
    width = std::gcd(width, i > 0                    ? radices[i].stride
                            : radices[0].stride == 1 ? radices[0].size
                                                     : 1);
  ViewRuns runs{layout.with_runs_first(1, width), width, {}};
  const Point origin = team.origin(layout);
  const Value own = origin[0] * layout.shape()[1] + origin[1];
  const Value first = view.at(own);
  // Whether a slot moves every thread equally far, in whichever direction.
  std::vector<Rewrite> rules = rules_of(view, false);
  for (Rewrite& rule : rules) rule.to = 1;
  const bool adds = rewritten(radices_of(layout.threads(), layout.shape()), rules).has_value();
  for (int slot = 0; slot < layout.slot_count(); slot += width) {
    const int offset = number_of(place(runs.layout.slots(), slot), layout.shape());
    runs.starts.push_back(adds ? first + (view.at(offset) - view.origin) : view.at(own + offset));
  }
  return runs;
}

}  // namespace

int Strided::at(int index) const {
  int number = origin;
  for (auto axis = axes.rbegin(); axis != axes.rend(); index /= (axis++)->size)
    number += index % axis->size * axis->stride;
  return number;
}

Value Strided::at(Value index) const {
  Value number = index.builder->integer(origin);
  const Radices radices = radices_of(*this);
  for (size_t i = 0; i < radices.size(); ++i) {
    number =
        number + (i + 1 < radices.size() ? index % radices[i].size : index) * radices[i].stride;
    index = index / radices[i].size;
  }
  return number;
}

bool Strided::is_identity() const {
  const Radices radices = radices_of(*this);
  return origin == 0 && (radices.empty() || (radices.size() == 1 && radices[0].stride == 1));
}

bool Strided::repeats() const {
  return std::ranges::any_of(axes, [](Axis axis) { return axis.size > 1 && axis.stride == 0; });
}

std::optional<Layout> source_layout(const Strided& view, const Layout& result, Shape source) {
  std::optional<Layout> layout = carried_over(result, rules_of(view, false), source);
  for (int slot = 0, total = result.slot_count(); layout && slot < total; ++slot) {
    const int number = view.at(number_of(place(result.slots(), slot), result.shape()));
    if (layout->slot_at({number / source[1], number % source[1]}) < 0) layout.reset();
  }
  return layout;
}

std::optional<Layout> result_layout(const Strided& view, const Layout& source, Shape result) {
  const std::optional<Layout> layout = carried_over(source, rules_of(view, true), result);
  return layout && source_slots(view, source, *layout) ? layout : std::nullopt;
}

std::optional<Tile> picked(const Tile& source, const Strided& view, const Layout& to) {
  const std::optional<std::vector<int>> slots = source_slots(view, source.layout(), to);
  if (!slots) return std::nullopt;
  const auto total = static_cast<int>(slots->size());
  int run = std::gcd(total, source.width());
  for (int i = 0; i < total; ++i)
    if (i == 0 || (*slots)[i] != (*slots)[i - 1] + 1) run = std::gcd(run, std::gcd(i, (*slots)[i]));
  std::vector<Value> chunks;
  for (int i = 0; i < total; i += run) chunks.push_back(source.slots((*slots)[i], run));
  return Tile(to, std::move(chunks));
}

Tile assembled(std::span<const Placed> parts, const Layout& whole) {
  std::vector<Value> chunks(whole.slot_count());
  for (const Placed& part : parts) {
    const auto slots = source_slots(part.place, whole, part.tile.layout());
    if (!slots) fail("a part does not fit the layout {}.", to_string(whole));
    for (int i = 0; i < std::ssize(*slots); ++i) chunks[(*slots)[i]] = part.tile.slots(i, 1);
  }
  // Slots that are copies of another.
  for (int slot = 0; slot < whole.slot_count(); ++slot)
    chunks[slot] = chunks[whole.slot_at(place(whole.slots(), slot))];
  return {whole, std::move(chunks)};
}

Tile gathered(const Team& team, std::span<const Placed> parts, const Strided& view,
              const Layout& to) {
  Builder& b = team.builder();
  const DType dtype = parts[0].tile.dtype();
  const DType stored = dtype == DType::I1 ? DType::I8 : dtype;
  const int size = bytes(stored), most = kChunkBytes / size;
  int total = 0;
  for (const Placed& part : parts) total += part.tile.shape()[0] * part.tile.shape()[1];
  const int mark = b.lds_mark();
  const int free = team.target().lds_bytes - round_up(mark, kChunkBytes);
  // A tile that is too large goes in rounds.
  const int each = std::min(total, std::clamp(free, 4096, 1 << 16) / kChunkBytes * most);
  const Value base = b.allocate_lds(int64_t{each} * size);
  const ViewRuns reads = runs_of(team, view, to, most);
  const ir::Type run = ir::Type::vector(stored, reads.width);
  std::vector<Value> chunks(reads.starts.size(), b.zero(run));
  for (int first = 0; first < total; first += each) {
    const auto at = [&](Value start, const Carried& carried, const std::function<void(Value)>& f) {
      const Value pointer = advance(base, (start - first) * size);
      if (each == total) return f(pointer);
      b.branch(b.op(Opcode::CmpUlt, {start - first, b.integer(each)}), carried,
               [&] { f(pointer); });
    };
    for (const Placed& part : parts) {
      const ViewRuns writes = runs_of(team, part.place, part.tile.layout(), most);
      const Tile ordered = convert(part.tile.rearranged(writes.layout, writes.width), stored);
      for (size_t i = 0; i < writes.starts.size(); ++i)
        at(writes.starts[i], {}, [&](Value pointer) {
          b.op(Opcode::Store, {pointer, ordered.chunks()[i]}, {0, int64_t{writes.width} * size});
        });
    }
    team.sync();
    for (size_t i = 0; i < chunks.size(); ++i)
      at(reads.starts[i], {&chunks[i]}, [&](Value pointer) {
        chunks[i] = b.op(Opcode::Load, {pointer}, {0, int64_t{reads.width} * size}, run);
      });
    team.sync();
  }
  b.release_lds(mark);
  return convert(Tile(reads.layout, std::move(chunks)), dtype).rearranged(to, reads.width);
}

}  // namespace rocke::tile
