#include "tile/exchange.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "support/error.h"
#include "support/numbers.h"
#include "tile/fitted_layout.h"
#include "tile/shared.h"

namespace rocke::tile {
namespace {

using ir::Type;

Value exchange_word(Value word, int mask) {
  Builder& b = *word.builder;
  const Target& target = *b.target();
  if (target.has(Feature::Amdgpu)) {
    constexpr int kUnmoved = 0b11'10'01'00;
    if (mask < 4) return b.op(Opcode::PermuteQuads, {word}, {kUnmoved ^ mask * 0b01'01'01'01});
    if (mask == 8) return b.op(Opcode::RotateRows, {word}, {8});
    if (mask == 16 && target.has(Feature::SwapRows)) return b.op(Opcode::SwapRows, {word});
  }
  if (mask < 32) return b.op(Opcode::Butterfly, {word}, {mask});
  return b.op(Opcode::Shuffle, {word, b.op(Opcode::LaneId) ^ mask});
}

// One digit of size two for each bit of the thread index, if all sizes are powers of two.
std::optional<Digits> binary(const Digits& digits) {
  Digits bits;
  for (const Digit& digit : digits) {
    if (!is_power_of_two(digit.size)) return std::nullopt;
    for (int unit = 1; unit < digit.size; unit *= 2)
      bits.push_back({2, digit.axis, digit.step * unit});
  }
  return bits;
}

// `slots` less a digit of size two, if they hold it.
std::optional<Digits> without(Digits slots, const Digit& bit) {
  for (auto digit = slots.begin(); digit != slots.end(); ++digit) {
    if (digit->axis != bit.axis || digit->step == 0 || bit.step % digit->step != 0) continue;
    const int below = bit.step / digit->step;
    if (digit->size % (2 * below) != 0) continue;
    const Digit above{digit->size / (2 * below), bit.axis, 2 * bit.step};
    digit->size = below;
    slots.insert(digit + 1, above);
    return slots;
  }
  return std::nullopt;
}

// Where two layouts differ in a few bits of the thread index: each lane takes in what its partners
// hold, then keeps its own part.
std::optional<Tile> within_waves(const Team& team, Tile tile, const Layout& to) {
  Digits threads = binary(tile.layout().threads()).value_or(Digits());
  const Digits wanted = binary(to.threads()).value_or(Digits());
  if (threads.empty() || threads.size() != wanted.size()) return std::nullopt;
  std::vector<size_t> gathered, selected;
  Digits held = tile.layout().slots();
  for (size_t i = 0; i < threads.size(); ++i) {
    if (threads[i] == wanted[i]) continue;
    if (threads[i].step > 0) {
      if (1 << i >= team.target().wave_size || gathered.size() == 2) return std::nullopt;
      gathered.push_back(i);
      held.push_back(threads[i]);
    }
    if (wanted[i].step > 0) selected.push_back(i);
  }
  for (const size_t i : selected) {
    const auto rest = without(held, wanted[i]);
    if (!rest) return std::nullopt;
    held = *rest;
  }

  const auto is_clear = [&](size_t i) { return equal(team.thread() & (1 << i), 0); };
  for (const size_t i : gathered) {
    const int word = std::gcd(tile.layout().slot_count(), std::max(1, 32 / bits(tile.dtype())));
    const std::vector<Value> own = tile.rearranged(tile.layout(), word).chunks();
    std::vector<Value> both(2 * own.size());
    for (size_t j = 0; j < own.size(); ++j) {
      const Value other = exchange(own[j], 1 << i);
      both[j] = select(is_clear(i), own[j], other);
      both[own.size() + j] = select(is_clear(i), other, own[j]);
    }
    const Digit moved = std::exchange(threads[i], {2, 0, 0});
    tile = {Layout(threads, tile.layout().slots() + Digits{moved}), std::move(both)};
  }
  for (const size_t i : selected) {
    const Digits rest = without(tile.layout().slots(), wanted[i]).value_or(Digits());
    const std::vector<Value> all =
        tile.rearranged(Layout(threads, rest + Digits{wanted[i]}), 1).chunks();
    std::vector<Value> kept;
    for (size_t j = 0, half = all.size() / 2; j < half; ++j)
      kept.push_back(select(is_clear(i), all[j], all[half + j]));
    threads[i] = wanted[i];
    tile = {Layout(threads, rest), std::move(kept)};
  }
  return tile;
}

bool is_in_all_threads(const Layout& layout) {
  return std::ranges::none_of(layout.threads(), &Digit::step);
}

int inner_axis_of(const Layout& layout) {
  return layout.run_length(0, 8) > layout.run_length(1, 8) ? 0 : 1;
}

int free_lds(const Team& team) {
  return team.target().lds_bytes - round_up(team.builder().lds_mark(), kChunkBytes);
}

// A tile that is too large goes in pieces, as far as both layouts divide.
Shape staged_piece(const Team& team, const Tile& tile, const Layout& to) {
  const int inner = inner_axis_of(to);
  const int most = std::min(32768, free_lds(team)) / bytes(tile.dtype());
  Shape piece = to.shape();
  for (const int axis : {1 - inner, inner}) {
    Shape half = piece;
    for (half[axis] /= 2;
         piece[0] * piece[1] > most && to.divides_into(half) && tile.layout().divides_into(half);
         half[axis] /= 2)
      piece = half;
  }
  return piece;
}

Tile through_lds(const Team& team, const Tile& tile, const Layout& to) {
  if (tile.dtype() == DType::I1)
    return convert(through_lds(team, convert(tile, DType::I8), to), DType::I1);
  Builder& b = team.builder();
  const DType dtype = tile.dtype();
  const int mark = b.lds_mark();
  const int inner = inner_axis_of(to);
  const Shape piece = staged_piece(team, tile, to);
  const Layout part = to.piece(piece);
  const SharedLayout staging = swizzled_for(
      team.target(), SharedLayout::plain(piece, inner, dtype),
      {plan_access(team.target(), tile.layout().piece(piece), inner, dtype, Direction::Store),
       plan_access(team.target(), part, inner, dtype, Direction::Load)});
  const SharedTile buffer{b.allocate_lds(staging.size_bytes()), 0, staging};
  std::vector<Tile> parts;
  for (int row = 0; row < to.shape()[0]; row += piece[0]) {
    for (int column = 0; column < to.shape()[1]; column += piece[1]) {
      store(team, buffer, tile.slice({row, column}, piece));
      team.sync();
      parts.push_back(load(team, buffer, part));
      team.sync();
    }
  }
  b.release_lds(mark);
  return joined(parts, to.shape());
}

}  // namespace

bool has_room_to_relayout(const Team& team, const Tile& tile, const Layout& to) {
  const Shape piece = staged_piece(team, tile, to);
  return piece[0] * piece[1] * bytes(tile.dtype()) <= free_lds(team);
}

Value exchange(Value value, int mask) {
  Builder& b = *value.builder;
  if (mask < 1 || mask >= b.target()->wave_size)
    fail("a mask of lanes is from 1 to {}, not {}.", b.target()->wave_size - 1, mask);
  const Type type = value.type();
  if (type.element == DType::I1)
    return convert(exchange(convert(value, DType::I8), mask), DType::I1);
  std::vector<Value> parts;
  if (type.bits() % 32 == 0) {
    const Value words = bitcast(value, Type::vector(DType::I32, type.bits() / 32));
    for (int i = 0; i < words.type().count; ++i)
      parts.push_back(exchange_word(slice(words, i), mask));
    return bitcast(ir::pack(parts), type);
  }
  const DType integer = bits(type.element) == 8 ? DType::I8 : DType::I16;
  for (int i = 0; i < type.count; ++i) {
    const Value word = convert(bitcast(slice(value, i), integer), DType::I32);
    parts.push_back(bitcast(convert(exchange_word(word, mask), integer), type.element));
  }
  return ir::pack(parts);
}

std::array<Value, 2> both_lanes(Value value, int bit) {
  Builder& b = *value.builder;
  if (bit < 16 || value.type().bits() != 32 || !b.target()->has(Feature::SwapLanes))
    return {value, exchange(value, bit)};
  const Value word = bitcast(value, DType::I32);
  const Value pair = b.op(Opcode::SwapLanes, {word, word}, {bit});
  return {bitcast(slice(pair, 0), value.type()), bitcast(slice(pair, 1), value.type())};
}

Tile relayout(const Team& team, const Tile& tile, const Layout& to) {
  Layout same_shape = to;
  for (const int axis : {0, 1})
    if (tile.shape()[axis] == 1 && to.shape()[axis] > 1) same_shape = same_shape.collapsed(axis);
  if (same_shape.shape() != tile.shape())
    fail("a {}x{} tile does not fit the layout {}.", tile.shape()[0], tile.shape()[1],
         to_string(to));
  if (!is_for_threads(to, team.threads()))
    fail("the layout {} is for {} threads, but {} work on it.", to_string(to), to.thread_count(),
         team.threads());
  Tile moved = tile;
  if (is_in_all_threads(same_shape) && is_in_all_threads(tile.layout())) {
    moved = {Layout(same_shape.threads(), tile.layout().slots()), tile.chunks()};
  } else if (same_shape.threads() != tile.layout().threads()) {
    std::optional<Tile> cheaply = within_waves(team, tile, same_shape);
    moved = cheaply ? *cheaply : through_lds(team, tile, same_shape);
  }
  return moved.rearranged(to, std::gcd(moved.width(), to.slot_count()));
}

}  // namespace rocke::tile
