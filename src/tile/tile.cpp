#include "tile/tile.h"

#include <numeric>

#include "support/error.h"

namespace rocke::tile {

Tile::Tile(Layout layout, std::vector<Value> chunks)
    : layout_(std::move(layout)), chunks_(std::move(chunks)) {
  ensure(std::ssize(chunks_) * width() == layout_.slot_count(), "a tile's chunks fill its slots");
}

Tile Tile::filled(const Layout& layout, Value value, int width) {
  return {layout, std::vector(layout.slot_count() / width, ir::splat(value, width))};
}

// Takes the longest aligned runs that all of `slots` fall into.
Value Tile::gather(const std::vector<int>& slots) const {
  const auto total = static_cast<int>(slots.size());
  const int each = width();
  int run = std::gcd(total, each);
  for (int i = 0; i < total; ++i)
    if (i == 0 || slots[i] != slots[i - 1] + 1) run = std::gcd(run, std::gcd(i, slots[i]));
  std::vector<Value> parts;
  for (int i = 0; i < total; i += run)
    parts.push_back(ir::slice(chunks_[slots[i] / each], slots[i] % each, run));
  return ir::pack(parts);
}

Value Tile::slots(int first, int count) const {
  if (count == width() && first % count == 0) return chunks_[first / count];
  std::vector<int> slots(count);
  std::iota(slots.begin(), slots.end(), first);
  return gather(slots);
}

Tile Tile::rearranged(const Layout& to, int width, Coord origin) const {
  if (to == layout_ && width == this->width()) return *this;
  Layout seen = to;
  for (const int axis : {0, 1})
    if (shape()[axis] == 1) seen = seen.collapsed(axis);
  bool possible = seen.threads() == layout_.threads();
  std::vector<Value> chunks;
  std::vector<int> slots;
  for (int slot = 0, total = to.slot_count(); possible && slot < total; ++slot) {
    Coord at = origin + place(to.slots(), slot);
    for (const int axis : {0, 1})
      if (shape()[axis] == 1) at[axis] = 0;
    slots.push_back(layout_.slot_at(at));
    possible = slots.back() >= 0;
    if (!possible || std::ssize(slots) < width) continue;
    chunks.push_back(gather(slots));
    slots.clear();
  }
  if (!possible)
    fail("a tile with the layout {} cannot be used as {}: other threads hold those elements.",
         to_string(layout_), to_string(to));
  return {to, std::move(chunks)};
}

Tile Tile::slice(Coord origin, Shape shape) const {
  const Layout piece = layout_.piece(shape);
  return rearranged(piece, std::gcd(width(), piece.slot_count()), origin);
}

Carried operator+(Carried a, const Carried& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Tile map(const Tile& tile, const std::function<Value(Value)>& f) {
  std::vector<Value> chunks;
  for (const Value chunk : tile.chunks()) chunks.push_back(f(chunk));
  return {tile.layout(), std::move(chunks)};
}

Tile map(const Tile& a, const Tile& b, const std::function<Value(Value, Value)>& f) {
  const Tile matched = b.rearranged(a.layout(), a.width());
  size_t index = 0;
  return map(a, [&](Value chunk) { return f(chunk, matched.chunks()[index++]); });
}

Tile convert(const Tile& tile, DType to) {
  return map(tile, [&](Value chunk) { return ir::convert(chunk, to); });
}

Tile indices(const Team& team, const Layout& layout, int axis) {
  const Value own = team.origin(layout)[axis];
  std::vector<Value> chunks;
  for (int slot = 0; slot < layout.slot_count(); ++slot)
    chunks.push_back(own + place(layout.slots(), slot)[axis]);
  return {layout, std::move(chunks)};
}

Tile joined(const std::vector<Tile>& pieces, Shape shape) {
  const Tile& first = pieces.at(0);
  const auto [rows, columns] = first.shape();
  std::vector<Value> chunks;
  for (const Tile& piece : pieces) {
    const Tile alike = piece.rearranged(first.layout(), first.width());
    chunks.insert(chunks.end(), alike.chunks().begin(), alike.chunks().end());
  }
  const Digits repeats = {{shape[1] / columns, 1, columns}, {shape[0] / rows, 0, rows}};
  return {Layout(first.layout().threads(), first.layout().slots() + repeats), std::move(chunks)};
}

}  // namespace rocke::tile
