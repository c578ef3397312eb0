#include "kernels/attention/loaders.h"

#include <algorithm>
#include <map>

#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr int kStagedColumns = 64;

bool holds_keys(Role role) { return role == Role::K || role == Role::V || role == Role::Dk || role == Role::Dv; }

}  // namespace

const Span& Loaders::span(Role role) const { return holds_keys(role) ? sequence_.keys : sequence_.queries; }

std::array<Value, 2> Loaders::token_and_head(const Rows& rows, Value row) const {
  if (!rows.packed) return {row, rows.head};
  return {a_.group.quotient(row), rows.head + a_.group.remainder(row)};
}

Window Loaders::window(const Rows& rows, const Team& team, const Layout& layout) const {
  const bool paged = a_[Role::Table] && holds_keys(rows.role);
  if (!rows.map && (paged || rows.packed || layout.shape()[1] > kMaxTileExtent)) return gathered(rows, team, layout);
  Builder& b = team.builder();
  const View& view = a_[rows.role];
  const Value column = rows.column ? rows.column : b.integer(0);
  if (rows.map) return {view.dtype(), layout.shape(), view.form, {}, rows.map, {column, rows.first, rows.head, sequence_.batch}};
  const GlobalView matrix{view.pointer({sequence_.batch, span(rows.role).start, rows.head, rows.shift}), view.form,
                          {rows.end, b.integer(rows.dim)}, {view.strides[1], view.strides[3]}};
  return matrix.window({rows.first, column}, layout.shape());
}

// Every row is looked up before any is read, so that the lookups wait together.
Window Loaders::gathered(const Rows& rows, const Team& team, const Layout& layout) const {
  const View& view = a_[rows.role];
  const Point own = team.origin(layout);
  const Value column = rows.column ? rows.column + own[1] : own[1];
  const Value shifted = rows.shift ? column + rows.shift : column;
  std::map<int, std::pair<Value, Value>> found;  // a pointer, and whether the row exists
  const Layout lines = layout.collapsed(1);
  for (int slot = 0; slot < lines.slot_count(); ++slot) {
    const int offset = place(lines.slots(), slot)[0];
    const Value row = rows.first + own[0] + offset;
    Value inside = row < rows.end;
    if (rows.role == Role::V && a_[Role::Seen])
      inside = inside & a_[Role::Seen].load({sequence_.index, rows.head, {}, select(inside, row, 0)});
    if (a_[Role::Table] && holds_keys(rows.role)) {
      const Value entry = select(inside, a_.page_size.quotient(row), 0);
      const Value page = a_[Role::Table].clamped({sequence_.index, entry}, -1, INT32_MAX);
      found[offset] = {view.pointer({page, a_.page_size.remainder(row), rows.head, shifted}),
                       inside & team.builder().op(Opcode::CmpUlt, {page, a_.pages})};
    } else {
      const auto [token, head] = token_and_head(rows, row);
      found[offset] = {view.pointer({sequence_.batch, span(rows.role).start + token, head, shifted}), inside};
    }
  }
  const bool whole = !rows.column && rows.dim == layout.shape()[1];
  const auto locate = [=, step = view.step(3), dim = rows.dim](const Point&, Coord slot) {
    const auto& [pointer, inside] = found.at(slot[0]);
    return Place{pointer, step * slot[1], whole ? inside : inside & (column < dim - slot[1])};
  };
  return {view.dtype(), layout.shape(), view.form, locate};
}

RowWriter::RowWriter(const Team& team, const Spec& spec) : team_(team) {
  Builder& b = team.builder();
  const int size = spec.config.tile[0] * kStagedColumns * bytes(spec.dtype());
  if (spec.specialized() && !spec.has(Role::Parts) && round_up(b.lds_mark(), 1024) + size <= team.target().lds_bytes)
    lds_ = b.allocate_lds(size, 1024);
}

void RowWriter::write(const Loaders& loaders, const Rows& rows, const Tile& tile) const {
  if (!lds_) return store(team_, loaders.window(rows, team_, tile.layout()), tile);
  Builder& b = team_.builder();
  // The rows of a group of waves are its own, or else each group has its own columns of them.
  const int rows_held = std::min(tile.shape()[0], team_.threads() / 2);
  const Shape piece = {rows_held, team_.threads() / 2 / rows_held * kStagedColumns};
  const SharedTile staging{lds_, 0, SharedLayout::for_tma(piece, 1, tile.dtype())};
  const Layout lines({{8, 1, 8}, {4, 0, 1}, {piece[0] / 16, 0, 16}, {piece[1] / kStagedColumns, 1, kStagedColumns}}, {{8, 1, 1}, {4, 0, 4}});
  std::vector<Tile> pieces;
  for (int column = 0; column < tile.shape()[1]; column += piece[1]) {
    b.op(ir::opcode("sync_wave"));
    store(team_, staging, tile.slice({0, column}, piece));
    b.op(ir::opcode("sync_wave"));
    pieces.push_back(load(team_, staging, lines));
  }
  const Tile moved = joined(pieces, tile.shape());
  store(team_, loaders.window(rows, team_, moved.layout()), moved);
}

}  // namespace rocke::attention
