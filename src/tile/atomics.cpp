#include "tile/atomics.h"

#include <algorithm>

#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/shared.h"

namespace rocke::tile {
namespace {

// Memory serves atomics in sectors of 32 bytes. A wave is to fill at least two at a time.
constexpr int kCoalescedBytes = 64;

struct UpdateOps {
  Opcode atomic, plain;
};

UpdateOps ops_of_update(Update update, bool is_unsigned) {
  using enum Opcode;
  switch (update) {
    case Update::Add: return {AtomicAdd, Add};
    case Update::Min: return {is_unsigned ? AtomicUmin : AtomicSmin, is_unsigned ? Umin : Smin};
    case Update::Max: return {is_unsigned ? AtomicUmax : AtomicSmax, is_unsigned ? Umax : Smax};
    case Update::And: return {AtomicAnd, And};
    case Update::Or: return {AtomicOr, Or};
    case Update::Xor: return {AtomicXor, Xor};
    default: return {AtomicExchange, Select};
  }
}

Value bits_of_element(Value x) { return bitcast(x, bits_type(x.type().element)); }

// The bits of a float, or for NaN, those that lose against all others.
Value bits_to_compare(Update update, Value value) {
  const Value word = bits_of_element(value);
  const auto largest = static_cast<int64_t>(~uint64_t{0} >> (65 - word.type().bits()));
  return select(equal(value, value), word, update == Update::Max ? -1 : largest);
}

Value after_update(Update update, Value old, Value value, bool is_unsigned, Value expected) {
  if (update == Update::Exchange) return value;
  if (update == Update::CompareAndSwap)
    return select(equal(bits_of_element(old), bits_of_element(expected)), value, old);
  const auto apply = [&](Update which, bool as_unsigned, Value a, Value b) {
    return a.builder->op(ops_of_update(which, as_unsigned).plain, {a, b});
  };
  if (!value.type().is_float()) return apply(update, is_unsigned, old, value);
  if (update == Update::Add) return old + value;
  const Value found = bits_of_element(old), word = bits_to_compare(update, value);
  const Update opposite = update == Update::Max ? Update::Min : Update::Max;
  return bitcast(
      select(word < 0, apply(opposite, true, found, word), apply(update, false, found, word)),
      value.type());
}

Updated update_within_word(Update update, Value pointer, Value value, bool is_unsigned,
                           Value expected) {
  Builder& b = *pointer.builder;
  const ir::Type type = value.type();
  const DType number = pointer.type().space == ir::Space::Lds ? DType::I32 : DType::I64;
  const Value byte = convert(b.op(Opcode::Address, {pointer}, {}, number), DType::I32) & 3;
  const Value word = advance(pointer, 0 - byte), shift = byte * 8;
  const auto part_of = [&](Value whole) {
    return bitcast(convert(whole >> shift, bits_type(type.element)), type);
  };
  const auto swap = [&](Value guess) {
    const Value old = part_of(guess);
    const Value changed = bits_of_element(old) ^
                          bits_of_element(after_update(update, old, value, is_unsigned, expected));
    const Value flips = b.op(Opcode::Zext, {changed}, {}, DType::I32) << shift;
    return b.op(Opcode::AtomicCas, {word, guess, guess ^ flips});
  };
  // A wrong guess costs no more than the load that would have avoided it.
  Value guess = b.integer(0);
  Value found = swap(guess);
  const Value first = found;
  b.loop_while(
      {&guess, &found}, [&] { return b.op(Opcode::CmpNe, {found, guess}); },
      [&] {
        guess = found;
        found = swap(guess);
      });
  return {part_of(found), {first}};
}

// Floats that are not negative are in the order of their bits, and negative ones in the reverse.
Updated keep_extreme_float(Update update, Value pointer, Value value) {
  Builder& b = *pointer.builder;
  const Value word = bits_to_compare(update, value);
  const Update opposite = update == Update::Max ? Update::Min : Update::Max;
  Updated updated{word};
  const auto issue = [&](Update which, bool is_unsigned) {
    updated.old = b.op(ops_of_update(which, is_unsigned).atomic, {pointer, word});
    updated.issued.push_back(updated.old);
  };
  b.branch(word < 0, {&updated.old}, [&] { issue(opposite, true); }, [&] { issue(update, false); });
  updated.old = bitcast(updated.old, value.type());
  return updated;
}

// Neighbouring lanes trade half their runs, so that each has runs of twice the length.
std::optional<Layout> with_doubled_runs(const Layout& layout, int inner, int run) {
  Digits threads = layout.threads(), slots = layout.slots();
  if (threads.empty() || threads[0].axis != inner || threads[0].step != run ||
      !is_power_of_two(layout.thread_count()))
    return std::nullopt;
  const Digit lanes = threads[0];
  const auto next = std::ranges::find_if(slots, [&](const Digit& digit) {
    return digit.axis == inner && digit.step == lanes.size * run && digit.size % 2 == 0;
  });
  if (next == slots.end()) return std::nullopt;
  threads[0] = {lanes.size / 2, inner, 2 * run};
  threads.insert(threads.begin(), {2, inner, next->step});
  *next = {next->size / 2, inner, 2 * next->step};
  slots.push_back({2, inner, run});
  return Layout(threads, slots);
}

}  // namespace

Updated update_atomically(Update update, Value pointer, Value value, bool is_unsigned,
                          Value expected) {
  Builder& b = *pointer.builder;
  const ir::Type type = value.type();
  if (type.bits() < 32) return update_within_word(update, pointer, value, is_unsigned, expected);
  if (type.is_float() && (update == Update::Min || update == Update::Max))
    return keep_extreme_float(update, pointer, value);
  Value found;
  if (type.is_float() && update == Update::Add)
    found = b.op(Opcode::AtomicFadd, {pointer, value});
  else if (update == Update::CompareAndSwap)
    found = b.op(Opcode::AtomicCas, {pointer, bits_of_element(expected), bits_of_element(value)});
  else
    found = b.op(ops_of_update(update, is_unsigned).atomic, {pointer, bits_of_element(value)});
  return {bitcast(found, type), {found}};
}

Layout layout_for_atomics(const Team& team, const Tile& tile, int inner, int width, bool may_sync) {
  const Layout& own = tile.layout();
  const Layout best = Layout::spread(own.shape(), inner, width, team.threads());
  if (own.threads().empty() || best.slot_count() > std::max(own.slot_count(), width)) return own;
  width = best.run_length(inner, width);
  const int run = own.run_length(inner, width);
  const Digit lanes = own.threads()[0];
  const bool fills = lanes.size * width * bytes(tile.dtype()) >= kCoalescedBytes;
  if (fills && run == width && lanes.axis == inner && lanes.step == width) return own;
  if (fills && 2 * run == width)
    if (const std::optional<Layout> doubled = with_doubled_runs(own, inner, run)) return *doubled;
  return may_sync && has_room_to_relayout(team, tile, best) ? best : own;
}

bool has_copies(const Layout& layout) {
  return std::ranges::count(layout.threads() + layout.slots(), 0, &Digit::step) > 0;
}

Value holds_first_copy(const Team& team, const Layout& layout) {
  Value first = team.builder().integer(1, DType::I1);
  int weight = 1;
  for (const Digit& digit : layout.threads()) {
    if (digit.step == 0) first = first & equal(team.thread() / weight % digit.size, 0);
    weight *= digit.size;
  }
  return first;
}

Tile from_first_copies(const Team& team, const Tile& tile) {
  const Layout& layout = tile.layout();
  if (!has_copies(layout)) return tile;
  Builder& b = team.builder();
  const DType dtype = tile.dtype();
  const int mark = b.lds_mark();
  const SharedLayout plain = SharedLayout::plain(layout.shape(), 1, dtype);
  const SharedTile staging{b.allocate_lds(plain.size_bytes()), 0, plain};
  const Point origin = team.origin(layout);
  b.when(holds_first_copy(team, layout), [&] {
    for (int slot = 0; slot < layout.slot_count(); ++slot)
      if (const Coord at = place(layout.slots(), slot); layout.slot_at(at) == slot)
        b.op(Opcode::Store, {staging.address(origin + at), tile.slots(slot, 1)}, {0, bytes(dtype)});
  });
  team.sync();
  const Tile all = load(team, staging, layout);
  team.sync();
  b.release_lds(mark);
  return all.rearranged(layout, tile.width());
}

}  // namespace rocke::tile
