#include "tile/shared_layout.h"

#include <algorithm>
#include <optional>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke::tile {
namespace {

using ir::Opcode;

// Whether `digits` begin with `pattern`.
bool begins_with(const Digits& digits, const Digits& pattern) {
  if (count(digits) < count(pattern)) return false;
  const int last = pattern.back().size;
  for (size_t i = 0; i < pattern.size(); ++i) {
    Digit digit = digits.at(i);
    if (i + 1 == pattern.size() && digit.size % last == 0) digit.size = last;
    if (digit != pattern[i]) return false;
  }
  return true;
}

// ldmatrix and stmatrix move four 8x8 matrices, in each of which a lane holds two neighbours.
std::optional<SharedAccess> by_matrices(const Layout& layout, int inner, Direction direction) {
  if (layout.slot_count() % 8 != 0) return std::nullopt;
  const int axis = layout.slots()[0].axis;
  if (!begins_with(layout.slots(), {{2, axis, 1}}) ||
      !begins_with(layout.threads(), {{4, axis, 2}, {8, 1 - axis, 1}}))
    return std::nullopt;
  int before = 1;
  for (const Digit& digit : layout.slots()) {
    if (before < 8 && std::max(digit.size, 8 / before) % std::min(digit.size, 8 / before) != 0)
      return std::nullopt;
    before *= digit.size;
  }
  const auto [matrices, rest] = split_digits(split_digits(layout.slots(), 2).second, 4);
  const Digits waves = split_digits(layout.threads(), 32).second;
  const bool stores = direction == Direction::Store;
  const Opcode op = axis == inner ? (stores ? Opcode::Stmatrix : Opcode::Ldmatrix)
                    : stores      ? Opcode::StmatrixTransposed
                                  : Opcode::LdmatrixTransposed;
  return SharedAccess{
      op, direction, 8, layout,
      Layout(Digits{{8, 1 - inner, 1}} + matrices + waves, Digits{{8, inner, 1}} + rest)};
}

// A transposing read gives each of 16 lanes one column of four rows.
std::optional<SharedAccess> by_transposing(const Layout& layout, int inner) {
  const int outer = 1 - inner;
  if (!begins_with(layout.threads(), {{16, inner, 1}}) ||
      !begins_with(layout.slots(), {{4, outer, 1}}))
    return std::nullopt;
  const Digits threads =
      Digits{{4, inner, 4}, {4, outer, 1}} + split_digits(layout.threads(), 16).second;
  const Digits slots = Digits{{4, inner, 1}} + split_digits(layout.slots(), 4).second;
  return SharedAccess{Opcode::LdsLoadTransposed, Direction::Load, 4, layout,
                      Layout(threads, slots)};
}

// Likewise of eight rows of bytes. Each row has its own address, so they are any eight of its
// slots.
std::optional<SharedAccess> by_transposing_bytes(const Layout& layout, int inner) {
  if (!begins_with(layout.threads(), {{16, inner, 1}}) || !is_power_of_two(layout.slot_count()) ||
      layout.slot_count() < 8)
    return std::nullopt;
  const auto [rows, rest] = split_digits(layout.slots(), 8);
  const Digits threads = Digits{{2, inner, 8}} + rows + split_digits(layout.threads(), 16).second;
  return SharedAccess{Opcode::LdsLoadTransposed, Direction::Load, 8, layout,
                      Layout(threads, Digits{{8, inner, 1}} + rest)};
}

}  // namespace

SharedLayout SharedLayout::plain(Shape shape, int inner, DType dtype, int pad_elements) {
  return {shape, inner, dtype, shape[inner] * bytes(dtype), pad_elements * bytes(dtype)};
}

SharedLayout SharedLayout::for_tma(Shape shape, int inner, DType dtype, int row_bytes) {
  if (row_bytes < kChunkBytes || shape[inner] * bytes(dtype) % row_bytes != 0 ||
      shape[1 - inner] % 8 != 0)
    fail(
        "TMA moves rows of {} bytes, eight at a time, so it cannot move a {}x{} tile of {} that "
        "is contiguous along axis {}.",
        std::max(row_bytes, kChunkBytes), shape[0], shape[1], name(dtype), inner);
  // The bits of an address from the eighth on flip those from the fifth on, within the row.
  SharedLayout layout{shape, inner, dtype, row_bytes};
  for (int bit = 0; bit < 3; ++bit) layout.flips[bit] = (row_bytes << bit) / 128 * kChunkBytes;
  return layout;
}

int SharedLayout::swizzle(int row) const {
  int flipped = 0;
  for (size_t bit = 0; bit < flips.size(); ++bit) flipped ^= (row >> bit & 1) * flips[bit];
  return flipped;
}

int SharedLayout::offset(Coord at) const {
  const int row = at[1 - inner];
  const int byte = at[inner] * bytes(dtype);
  return byte / row_bytes * panel_bytes() + row * pitch() + (byte % row_bytes ^ swizzle(row));
}

SharedAccess plan_access(const Target& target, const Layout& layout, int inner, DType dtype,
                         Direction direction) {
  std::optional<SharedAccess> special;
  if (bits(dtype) == 16 && target.has(Feature::LdsMatrices))
    special = by_matrices(layout, inner, direction);
  if (bits(dtype) == 16 && target.has(Feature::LdsTranspose) && direction == Direction::Load)
    special = by_transposing(layout, inner);
  if (dtype == DType::I8 && target.has(Feature::LdsTranspose) && direction == Direction::Load)
    special = by_transposing_bytes(layout, inner);
  if (special) return *special;
  const int width = layout.run_length(inner, kChunkBytes / bytes(dtype));
  const Layout data = layout.with_runs_first(inner, width);
  return {direction == Direction::Load ? Opcode::Load : Opcode::Store, direction, width, data,
          data};
}

}  // namespace rocke::tile
