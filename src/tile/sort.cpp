#include "tile/sort.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "ir/math.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/reduce.h"
#include "tile/shared.h"

namespace rocke::tile {
namespace {

int64_t largest_of_width(int width) { return INT64_MAX >> (64 - width); }

Tile map_scalars(const Tile& tile, const std::function<Value(Value)>& f) {
  return map(tile.rearranged(tile.layout(), 1), f);
}

// Signed integers whose ascending order is the wanted one. They are i32 or i64, but keep to the
// range of width() bits.
class SortKeys {
 public:
  SortKeys(DType dtype, ElementOrder order) : dtype_(dtype), order_(order) {}

  // A float that has no arithmetic is compared as an f32.
  DType compared() const { return dtype_ > DType::F64 ? DType::F32 : dtype_; }
  int width() const { return std::max(bits(compared()), 8); }
  DType type() const { return width() == 64 ? DType::I64 : DType::I32; }
  int64_t last() const { return largest_of_width(width()); }

  // With `merge_zeros`, -0 and 0 have one key.
  Value of(Value x, int64_t for_nan, bool merge_zeros) const {
    if (!is_float(dtype_)) return directed(convert(signed_form(x), type()));
    const Value word = convert(bitcast(convert(x, compared()), integer()), type());
    const Value size = word & last();
    const Value key = merge_zeros ? select(word < 0, 0 - size, size) : mirrored(word);
    const auto infinity = static_cast<int64_t>(encode_float(HUGE_VAL, compared()));
    return select(size > infinity, for_nan, directed(key));
  }

  Value element(Value key) const {
    key = directed(key);
    if (!is_float(dtype_)) return signed_form(convert(key, dtype_));
    return convert(bitcast(convert(mirrored(key), integer()), compared()), dtype_);
  }

 private:
  DType integer() const { return width() == 16 ? DType::I16 : type(); }
  // Each of these three undoes itself.
  Value directed(Value key) const { return order_.descending ? key ^ -1 : key; }
  Value signed_form(Value x) const { return order_.is_unsigned ? x ^ (-last() - 1) : x; }
  Value mirrored(Value word) const { return select(word < 0, word ^ last(), word); }

  DType dtype_;
  ElementOrder order_;
};

// A key and an index below `length`, in as few bits as will do.
class IndexedKeys {
 public:
  IndexedKeys(int width, int length)
      : index_bits_(std::bit_width(static_cast<unsigned>(length - 1))),
        words_(width == 64                 ? 3
               : width + index_bits_ <= 32 ? 1
                                           : 2) {}

  ElementParts of(Value key, Value index) const {
    if (words_ == 1) return {key << index_bits_ | index};
    if (words_ == 2) return {bitcast(ir::pack(std::array{index, key}), DType::I64)};
    return {key, index};
  }

  Value index(const ElementParts& parts) const {
    if (words_ == 1) return parts[0] & ((1 << index_bits_) - 1);
    return convert(parts.back(), DType::I32);
  }

 private:
  int index_bits_, words_;
};

Value precedes(const ElementParts& a, const ElementParts& b) {
  return a.size() == 1 ? a[0] < b[0] : (a[0] < b[0]) | (equal(a[0], b[0]) & (a[1] < b[1]));
}

bool is_one_word(const ElementParts& a) { return a.size() == 1 && a[0].type() == DType::I32; }

ElementParts first_in_order(const ElementParts& a, const ElementParts& b) {
  return is_one_word(a) ? ElementParts{min(a[0], b[0])} : select_parts(precedes(a, b), a, b);
}

// How the threads share rows of a length that is a power of two.
struct RowSharing {
  int along, across, held;
  Digit rows, copies;

  RowSharing(const Team& team, Shape shape) {
    constexpr int kFewestLanes = 8, kShortRun = 4;
    const int threads = team.threads(), spare = threads / std::gcd(shape[0], threads);
    // An exchange costs more than a comparison, so threads go to other rows first. A few lanes stay
    // together for the sake of the loads, and a short row stays in one wave.
    along = std::max(spare & -spare, std::min(kFewestLanes, shape[1] / kShortRun));
    along = std::min({along, shape[1], std::max(team.target().wave_size, shape[1] / kShortRun)});
    across = std::gcd(shape[0], threads / along);
    held = shape[1] / along;
    rows = {shape[0] / across, 0, across};
    copies = {threads / along / across, 0, 0};
  }

  Layout with_runs(int run) const {
    return {{{along, 1, run}, {across, 0, 1}, copies},
            {{run, 1, 1}, {held / run, 1, run * along}, rows}};
  }
};

// A row's places are numbered by slot, then by thread. Two sorted halves are merged by comparing
// each place with its mirror image, and then with places half, a quarter, ... as far. So the lower
// place always keeps the lesser.
class BitonicNetwork {
 public:
  BitonicNetwork(const Team& team, int held, std::vector<ElementParts>& items)
      : team_(team), held_(held), items_(items) {}

  void sort(int length) {
    for (int size = 2; size <= length; size *= 2) {
      compare(size - 1);
      for (int distance = size / 4; distance > 0; distance /= 2) compare(distance);
    }
  }

 private:
  // Each place with the one that differs in the bits of `mask`.
  void compare(int mask) {
    const size_t slots = mask % held_;
    const int threads = mask / held_;
    if (threads == 0) {
      for (size_t i = 0; i < items_.size(); ++i)
        if (i < (i ^ slots)) put_in_order(items_[i], items_[i ^ slots]);
      return;
    }
    const std::vector<ElementParts> others = of_partner(threads);
    const auto top = static_cast<int>(std::bit_floor(static_cast<unsigned>(threads)));
    const Value upper = (team_.thread() & top) > 0;
    for (size_t i = 0; i < items_.size(); ++i) {
      const ElementParts& other = others[i ^ slots];
      items_[i] = select_parts(precedes(other, items_[i]) ^ upper, other, items_[i]);
    }
  }

  static void put_in_order(ElementParts& a, ElementParts& b) {
    const ElementParts low = first_in_order(a, b);
    b = is_one_word(a) ? ElementParts{max(a[0], b[0])} : select_parts(precedes(a, b), b, a);
    a = low;
  }

  std::vector<ElementParts> of_partner(int mask) const {
    std::vector<ElementParts> others;
    if (mask < team_.target().wave_size) {
      for (const ElementParts& item : items_)
        others.push_back(map_words(item, [&](Value word) { return exchange(word, mask); }));
      return others;
    }
    std::vector<Value> words;
    for (const ElementParts& item : items_)
      map_words(item, [&](Value word) { return words.emplace_back(word); });
    swap_through_lds(words, mask);
    auto next = words.begin();
    for (const ElementParts& item : items_)
      others.push_back(map_words(item, [&](Value) { return *next++; }));
    return others;
  }

  // Neighbouring threads write neighbouring chunks, so the banks have no conflicts.
  void swap_through_lds(std::span<Value> words, int mask) const {
    Builder& b = team_.builder();
    const int mark = b.lds_mark();
    const int width = std::gcd(static_cast<int>(words.size()), 4);
    const int chunks = static_cast<int>(words.size()) / width;
    const int size = 4 * width, pitch = size * team_.threads();
    const int room = std::min(32768, team_.target().lds_bytes - round_up(mark, kChunkBytes));
    const int at_once = std::clamp(room / pitch, 1, chunks);
    const Value base = b.allocate_lds(int64_t{at_once} * pitch);
    const Value own = advance(base, team_.thread() * size);
    const Value partner = advance(base, (team_.thread() ^ mask) * size);
    for (int first = 0; first < chunks; first += at_once) {
      const auto chunk = [&](int64_t i) { return words.subspan((first + i) * width, width); };
      const int count = std::min(at_once, chunks - first);
      for (int64_t i = 0; i < count; ++i)
        b.op(Opcode::Store, {own, ir::pack(chunk(i))}, {i * pitch, size});
      team_.sync();
      for (int64_t i = 0; i < count; ++i) {
        const Value read =
            b.op(Opcode::Load, {partner}, {i * pitch, size}, ir::Type::vector(DType::I32, width));
        for (int j = 0; j < width; ++j) chunk(i)[j] = slice(read, j);
      }
      team_.sync();
    }
    b.release_lds(mark);
  }

  const Team& team_;
  int held_;
  std::vector<ElementParts>& items_;
};

// What `read` takes from a copy of the tile in LDS.
Tile via_plain_copy(const Team& team, const Tile& tile,
                    const std::function<Tile(const SharedTile&)>& read) {
  Builder& b = team.builder();
  const int mark = b.lds_mark();
  const auto layout = SharedLayout::plain(tile.shape(), 1, tile.dtype());
  const SharedTile copy{b.allocate_lds(layout.size_bytes()), 0, layout};
  store(team, copy, tile);
  team.sync();
  Tile result = read(copy);
  team.sync();
  b.release_lds(mark);
  return result;
}

Tile padded_keys(const Team& team, const Tile& keys, const Layout& to, int64_t padding) {
  return via_plain_copy(team, keys, [&](const SharedTile& copy) {
    const int length = keys.shape()[1];
    return map(indices(team, to, 0), indices(team, to, 1), [&](Value row, Value column) {
      const Value key =
          team.builder().op(Opcode::Load, {copy.address({row, min(column, length - 1)})},
                            {0, bytes(keys.dtype())}, keys.dtype());
      return select(column < length, key, padding);
    });
  });
}

}  // namespace

Value ascending_key(Value x, bool is_unsigned, int64_t for_nan) {
  return SortKeys(x.type().element, {.is_unsigned = is_unsigned}).of(x, for_nan, true);
}

int key_bits(DType element) { return SortKeys(element, {}).width(); }

Tile index_of_best(const Team& team, const Tile& tile, int axis, ElementOrder order) {
  const SortKeys keys(tile.dtype(), order);
  const Layout kept = tile.layout().collapsed(axis);
  Digits along = tile.layout().slots();
  std::erase_if(along, [&](const Digit& digit) { return digit.axis != axis || digit.step == 0; });
  std::ranges::sort(along, {}, &Digit::step);

  // A thread meets its own elements in order, so their indices need no comparing, and are constants
  // until the end. Floats are compared as they are, which spares making a key of each.
  const bool floats = is_float(tile.dtype());
  const Tile compared = floats ? convert(tile, keys.width() == 64 ? DType::F64 : DType::F32)
                               : map_scalars(tile, [&](Value x) { return keys.of(x, 0, false); });
  const SortKeys of_compared(compared.dtype(), order);
  const IndexedKeys indexed(floats ? of_compared.width() : keys.width(), tile.shape()[axis]);
  const auto keep_better = [&](const ElementParts& a, const ElementParts& b) {
    const Value stays = !floats            ? a[0] <= b[0]
                        : order.descending ? (a[0] >= b[0]) | ir::is_nan(a[0])
                                           : (a[0] <= b[0]) | ir::is_nan(a[0]);
    return select_parts(stays, a, b);
  };
  Zipped own = reordered(zip({compared}), along + kept.slots());
  const int held = count(along);
  for (int i = 0; i < std::ssize(own.slots); ++i)
    own.slots[i].push_back(team.builder().integer(place(along, i % held)[axis]));
  const Value origin = team.origin(tile.layout())[axis];
  std::vector<ElementParts> bests;
  for (size_t first = 0; first < own.slots.size(); first += held) {
    const ElementParts best = combine_all(std::span(own.slots).subspan(first, held), keep_better);
    const Value key = floats ? of_compared.of(best[0], -of_compared.last() - 1, true) : best[0];
    bests.push_back(indexed.of(key, origin + best[1]));
  }

  Zipped all = reduce_threads(team, Zipped{kept, bests}, tile.layout(), axis, first_in_order);
  for (ElementParts& parts : all.slots) parts = {indexed.index(parts)};
  return all.part(0);
}

Layout layout_for_sort(const Team& team, Shape shape, DType dtype) {
  const RowSharing sharing(team, shape);
  return sharing.with_runs(std::min(sharing.held, kChunkBytes / bytes(dtype)));
}

Tile sort_rows(const Team& team, const Tile& tile, ElementOrder order, bool give_indices) {
  const auto [rows, length] = tile.shape();
  const Shape padded{rows, static_cast<int>(std::bit_ceil(static_cast<unsigned>(length)))};
  const RowSharing sharing(team, padded);
  const SortKeys keys(tile.dtype(), order);
  const auto to_keys = [&](const Tile& elements) {
    return map_scalars(elements, [&](Value x) { return keys.of(x, keys.last(), give_indices); });
  };
  // The network does not mind where in a row an element starts.
  const Tile start =
      padded[1] == length
          ? to_keys(relayout(team, tile, layout_for_sort(team, padded, tile.dtype())))
          : padded_keys(team, to_keys(tile), sharing.with_runs(1), keys.last());
  Zipped all = zip({start, indices(team, start.layout(), 1)});
  const IndexedKeys indexed(keys.width(), padded[1]);
  for (ElementParts& parts : all.slots)
    parts = give_indices ? indexed.of(parts[0], parts[1]) : ElementParts{parts[0]};

  BitonicNetwork(team, sharing.held, all.slots).sort(padded[1]);

  all.layout = sharing.with_runs(sharing.held);
  if (give_indices)
    for (ElementParts& parts : all.slots) parts = {indexed.index(parts)};
  Tile sorted = all.part(0);
  if (padded[1] != length)
    sorted = via_plain_copy(
        team, sorted, [&](const SharedTile& copy) { return load(team, copy, tile.layout()); });
  return give_indices ? sorted : map_scalars(sorted, [&](Value key) { return keys.element(key); });
}

}  // namespace rocke::tile
