#include "tile/zipped.h"

#include "tile/exchange.h"

namespace rocke::tile {
namespace {

DType narrow_integer(ir::Type type) {
  return type.bits() == 1 ? DType::I1 : type.bits() == 8 ? DType::I8 : DType::I16;
}

std::vector<Value> words_of_parts(const ElementParts& parts) {
  std::vector<Value> words;
  for (const Value part : parts) {
    const ir::Type type = part.type();
    const Value all = type.bits() < 32
                          ? convert(bitcast(part, narrow_integer(type)), DType::I32)
                          : bitcast(part, ir::Type::vector(DType::I32, type.bits() / 32));
    for (int i = 0; i < all.type().count; ++i) words.push_back(slice(all, i));
  }
  return words;
}

ElementParts parts_of_words(std::span<const Value> words, const ElementParts& like) {
  ElementParts parts;
  for (const Value part : like) {
    const ir::Type type = part.type();
    const int count = std::max(type.bits() / 32, 1);
    const Value all = ir::pack(words.first(count));
    parts.push_back(bitcast(type.bits() < 32 ? convert(all, narrow_integer(type)) : all, type));
    words = words.subspan(count);
  }
  return parts;
}

}  // namespace

Tile Zipped::part(size_t index) const {
  std::vector<Value> chunks;
  for (const ElementParts& parts : slots) chunks.push_back(parts[index]);
  return {layout, std::move(chunks)};
}

Zipped zip(const std::vector<Tile>& tiles) {
  Zipped all{tiles.at(0).layout(), {}};
  all.slots.resize(all.layout.slot_count());
  for (const Tile& tile : tiles) {
    const Tile scalars = tile.rearranged(all.layout, 1);
    for (size_t i = 0; i < all.slots.size(); ++i) all.slots[i].push_back(scalars.chunks()[i]);
  }
  return all;
}

Zipped reordered(const Zipped& tiles, const Digits& slots) {
  Zipped result{{tiles.layout.threads(), slots}, {}};
  for (int slot = 0, total = count(slots); slot < total; ++slot)
    result.slots.push_back(tiles.slots.at(tiles.layout.slot_at(place(slots, slot))));
  return result;
}

Zipped relayout(const Team& team, const Zipped& tiles, const Layout& to) {
  const ElementParts& like = tiles.slots[0];
  if (like.size() == 1) return zip({relayout(team, tiles.part(0), to)});
  Zipped words{tiles.layout, {}};
  for (const ElementParts& parts : tiles.slots) words.slots.push_back(words_of_parts(parts));
  std::vector<Tile> planes;
  for (size_t i = 0; i < words.slots[0].size(); ++i) planes.push_back(words.part(i));
  // The planes lie one below the other.
  const auto [rows, columns] = to.shape();
  const auto depth = static_cast<int>(planes.size());
  const Tile moved = relayout(team, joined(planes, {rows * depth, columns}),
                              Layout(to.threads(), to.slots() + Digits{{depth, 0, rows}}));
  for (int i = 0; i < depth; ++i) planes[i] = moved.rearranged(to, 1, {i * rows, 0});
  Zipped result = zip(planes);
  for (ElementParts& parts : result.slots) parts = parts_of_words(parts, like);
  return result;
}

ElementParts combine_all(std::span<const ElementParts> elements, const CombineParts& combine) {
  if (elements.size() == 1) return elements[0];
  const ElementParts first = combine_all(elements.first(elements.size() / 2), combine);
  return combine(first, combine_all(elements.subspan(elements.size() / 2), combine));
}

ElementParts select_parts(Value condition, const ElementParts& a, const ElementParts& b) {
  ElementParts chosen;
  for (size_t i = 0; i < a.size(); ++i) chosen.push_back(select(condition, a[i], b[i]));
  return chosen;
}

ElementParts map_words(const ElementParts& parts, const std::function<Value(Value)>& move) {
  std::vector<Value> words = words_of_parts(parts);
  for (Value& word : words) word = move(word);
  return parts_of_words(words, parts);
}

}  // namespace rocke::tile
