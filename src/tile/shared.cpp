#include "tile/shared.h"

#include <bit>
#include <map>

#include "support/error.h"

namespace rocke::tile {
namespace {

// The bits that a thread's origin may have set along `axis`.
int possible_bits(const Layout& layout, int axis) {
  int largest = 0;
  int steps = 0;
  bool binary = true;
  for (const Digit& digit : layout.threads()) {
    if (digit.axis != axis || digit.step == 0) continue;
    largest += (digit.size - 1) * digit.step;
    steps |= digit.step;
    binary &= std::has_single_bit(static_cast<unsigned>(digit.size * digit.step));
  }
  if (binary) return largest;
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(largest + 1)) - 1) &
         -(steps & -steps);
}

// Addresses of one thread's accesses, from as few registers as the swizzle allows: one for each
// way in which a slot flips the bits that also depend on the thread, plus constants.
class Addresser {
 public:
  Addresser(const Team& team, const SharedTile& tile, const Layout& layout)
      : tile_(tile),
        origin_(team.origin(layout)),
        row_bits_(possible_bits(layout, 1 - tile.layout.inner)),
        byte_bits_(possible_bits(layout, tile.layout.inner) * bytes(tile.layout.dtype)) {
    varying_ = byte_bits_;
    for (size_t bit = 0; bit < tile.layout.flips.size(); ++bit) {
      if ((row_bits_ >> bit & 1) != 0) varying_ |= tile.layout.flips[bit];
      if (tile.layout.flips[bit] != 0) swizzled_rows_ = (2 << bit) - 1;
    }
  }

  // A pointer, and a constant to add to it.
  std::pair<Value, int> at(Coord slot) {
    const SharedLayout& layout = tile_.layout;
    const int row = slot[1 - layout.inner];
    const int byte = slot[layout.inner] * bytes(layout.dtype);
    const bool linear = swizzled_rows_ == 0 && layout.panels() == 1;
    const bool carries = (row & row_bits_ & swizzled_rows_) != 0 || (byte & byte_bits_) != 0;
    if (carries && !linear) return {tile_.address(origin_ + slot), 0};
    const int flipped = linear ? 0 : (byte % layout.row_bytes ^ layout.swizzle(row)) & varying_;
    Value& pointer = pointers_[flipped];
    if (!pointer) pointer = ir::advance(tile_.base, thread_offset(layout, origin_, flipped));
    return {pointer, tile_.offset + layout.offset(slot) - flipped};
  }

  static Value thread_offset(const SharedLayout& layout, const Point& at, int flipped) {
    const Value row = at[1 - layout.inner];
    Value byte = at[layout.inner] * bytes(layout.dtype);
    Value offset = row * layout.pitch();
    if (layout.panels() > 1) {
      offset = offset + byte / layout.row_bytes * layout.panel_bytes();
      byte = byte % layout.row_bytes;
    }
    return offset + (byte ^ swizzle(layout, row) ^ flipped);
  }

 private:
  const SharedTile& tile_;
  Point origin_;
  int row_bits_, byte_bits_;
  int varying_ = 0;
  int swizzled_rows_ = 0;
  std::map<int, Value> pointers_;
};

std::vector<int64_t> attributes_of(const SharedAccess& access, const SharedLayout& layout,
                                   int offset) {
  if (access.op != Opcode::Load && access.op != Opcode::Store) return {offset};
  const int sizes = access.width * bytes(layout.dtype) | layout.pitch();
  return {offset, sizes & -sizes};
}

void check_inside(const SharedTile& tile, const Layout& layout, Coord origin) {
  const Coord end = origin + layout.shape();
  if (origin[0] < 0 || origin[1] < 0 || end[0] > tile.layout.shape[0] ||
      end[1] > tile.layout.shape[1])
    fail("a {}x{} tile at ({}, {}) is not inside a {}x{} tile in LDS.", layout.shape()[0],
         layout.shape()[1], origin[0], origin[1], tile.layout.shape[0], tile.layout.shape[1]);
}

}  // namespace

Value SharedTile::address(const Point& at) const {
  return ir::advance(ir::advance(base, Addresser::thread_offset(layout, at, 0)), offset);
}

Value swizzle(const SharedLayout& layout, Value row) {
  // Bits that move by the same distance move together.
  std::map<int, int> masks;
  for (int from = 0; from < std::ssize(layout.flips); ++from)
    for (int to = 0; layout.flips[from] >> to != 0; ++to)
      masks[to - from] |= layout.flips[from] & 1 << to;
  Value flipped = row.builder->integer(0);
  for (const auto& [distance, mask] : masks)
    if (mask != 0) flipped = flipped ^ ((distance > 0 ? row << distance : row >> -distance) & mask);
  return flipped;
}

Tile load(const Team& team, const SharedTile& from, const Layout& layout, Coord origin) {
  check_inside(from, layout, origin);
  const DType dtype = from.layout.dtype;
  const SharedAccess access =
      plan_access(team.target(), layout, from.layout.inner, dtype, Direction::Load);
  Addresser addresser(team, from, access.addresses);
  std::vector<Value> chunks;
  for (int slot = 0; slot < layout.slot_count(); slot += access.width) {
    const auto [pointer, offset] = addresser.at(origin + place(access.addresses.slots(), slot));
    chunks.push_back(team.builder().op(access.op, {pointer},
                                       attributes_of(access, from.layout, offset),
                                       ir::Type::vector(dtype, access.width)));
  }
  return Tile(access.data, std::move(chunks)).rearranged(layout, access.width);
}

void store(const Team& team, const SharedTile& to, const Tile& tile, Coord origin) {
  check_inside(to, tile.layout(), origin);
  if (tile.dtype() != to.layout.dtype)
    fail<TypeError>("a tile of {} cannot be stored in LDS that holds {}. Convert it first.",
                    name(tile.dtype()), name(to.layout.dtype));
  const SharedAccess access =
      plan_access(team.target(), tile.layout(), to.layout.inner, tile.dtype(), Direction::Store);
  Addresser addresser(team, to, access.addresses);
  const Tile ordered = tile.rearranged(access.data, access.width);
  int slot = 0;
  for (const Value chunk : ordered.chunks()) {
    const auto [pointer, offset] = addresser.at(origin + place(access.addresses.slots(), slot));
    team.builder().op(access.op, {pointer, chunk}, attributes_of(access, to.layout, offset));
    slot += access.width;
  }
}

std::vector<Value> run_addresses(const Team& team, const SharedTile& tile, const Layout& layout,
                                 int width) {
  Addresser addresser(team, tile, layout);
  std::vector<Value> addresses;
  for (int slot = 0; slot < layout.slot_count(); slot += width) {
    const auto [pointer, offset] = addresser.at(place(layout.slots(), slot));
    addresses.push_back(ir::advance(pointer, offset));
  }
  return addresses;
}

SharedTile transposed(SharedTile tile) {
  std::swap(tile.layout.shape[0], tile.layout.shape[1]);
  tile.layout.inner = 1 - tile.layout.inner;
  return tile;
}

}  // namespace rocke::tile
