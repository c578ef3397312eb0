#include "kernels/attention/loaders.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "support/numbers.h"
#include "tile/exchange.h"

namespace rocke::attention {
namespace {

using namespace tile;

bool holds_keys(Role role) {
  return role == Role::K || role == Role::V || role == Role::KTokenScale ||
         role == Role::VTokenScale || (role >= Role::Dk && role <= Role::DvParts);
}

Value first_token(const Sequence& sequence, Role role) {
  return (holds_keys(role) ? sequence.keys : sequence.queries).start;
}

// The table has an entry for it, also if the row is outside the range.
Value entry_for(const Arguments& a, const Sequence& sequence, const RowRange& rows, Value row) {
  const Value key = select(row < rows.end, row, 0);
  return table_entry(a, sequence, a.cache_rows.value ? key : a.page_size.quotient(key));
}

Found in_cache(const Arguments& a, const Sequence& sequence, const RowRange& rows, Value row,
               Value entry) {
  Value inside = row < rows.end;
  if (rows.begin) inside = inside & (row >= rows.begin);
  if ((rows.role == Role::V || rows.role == Role::VTokenScale) && a[Role::Seen]) {
    inside = inside & (equal(a.bias_columns, 1) | (row < a.bias_columns));
    inside = inside & a.load(Role::Seen, {sequence.index, rows.head, select(inside, row, 0)});
  }
  const Slot slot = slot_of(a, page_named(a, entry), row);
  return {a[rows.role].offset({slot.page, rows.head, slot.row}), inside & slot.exists};
}

// For each of this thread's rows. Neighbouring lanes hold the same rows, so each looks up one of
// them and tells the others.
std::vector<Found> look_up_together(const Arguments& a, const Sequence& sequence,
                                    const RowRange& rows, const Team& team, const Layout& layout,
                                    Lookahead* ahead) {
  Builder& b = team.builder();
  const Digits lines = layout.collapsed(1).slots();
  const Digit across = layout.threads().at(0);
  const int sharers =
      across.axis == 1 && count(lines) >= 2 ? std::gcd(across.size, team.target().wave_size) : 1;
  const Value lane = team.thread() % team.target().wave_size;
  const Value leader = lane & -sharers;
  std::vector<Found> found;
  for (int first = 0; first < count(lines); first += sharers) {
    Value row = rows.first + team.origin(layout)[0];
    Value slot = sharers > 1 ? lane % sharers + first : b.integer(first);
    for (const Digit& digit : lines) {
      row = row + slot % digit.size * digit.step;
      slot = slot / digit.size;
    }
    if (!ahead || ahead->keys == 0) {
      found.push_back(look_up(a, sequence, rows, row));
      continue;
    }
    row = b.op(Opcode::Opaque, {row});  // or LLVM keeps a counter for each use
    if (ahead->entries.size() == found.size())
      ahead->entries.push_back(entry_for(a, sequence, rows, row));
    Value& entry = ahead->entries[found.size()];
    // A copy made here frees the register. One made at the end of the step would wait for all
    // loads.
    found.push_back(in_cache(a, sequence, rows, row, ir::pinned(entry)));
    entry = entry_for(a, sequence, rows, row + ahead->keys);
  }
  if (sharers == 1) return found;

  std::vector<Found> shared;
  for (const Found& own : found) {
    const Value words = bitcast(own.offset, ir::Type::vector(DType::I32, 2));
    const Value inside = b.op(Opcode::Ballot, {own.inside}) >> convert(leader, DType::I64);
    for (int i = 0; i < sharers && std::ssize(shared) < count(lines); ++i) {
      const auto word = [&](int half) {
        return b.op(Opcode::Shuffle, {slice(words, half), leader + i});
      };
      shared.push_back({bitcast(ir::pack(std::array{word(0), word(1)}), DType::I64),
                        convert(inside & int64_t{1} << i, DType::I1)});
    }
  }
  return shared;
}

// Every row is looked up before any is read, so that the lookups wait together.
Window gathered(const Arguments& a, const Sequence& sequence, const RowRange& rows,
                const Team& team, const Layout& layout, Lookahead* ahead) {
  const TensorView& view = a[rows.role];
  const Value own = team.origin(layout)[1];
  const Value column = rows.column ? rows.column + own : own;
  const Value start = view.pointer({{}, {}, {}, column});
  const Digits lines = layout.collapsed(1).slots();
  std::map<int, std::pair<Value, Value>> found;  // a pointer, and whether the row exists
  int line = 0;
  for (const auto& [offset, inside] : look_up_together(a, sequence, rows, team, layout, ahead))
    found[place(lines, line++)[0]] = {ir::advance(start, offset), inside};
  const bool whole = !rows.column && rows.dim == layout.shape()[1];
  const auto locate = [=, step = view.step(3), dim = rows.dim](const Point&, Coord slot) {
    const auto& [pointer, inside] = found.at(slot[0]);
    return Place{pointer, step * slot[1], whole ? inside : inside & (column < dim - slot[1])};
  };
  return {view.dtype(), layout.shape(), view.form, locate};
}

}  // namespace

std::array<Value, 2> token_and_head(const Arguments& a, const RowRange& rows, Value row) {
  if (!rows.packed) return {row, rows.head};
  const auto [token, member] = a.group.divide(row);
  return {token, rows.head + member};
}

Slot slot_of(const Arguments& a, const Page& named, Value key) {
  if (!a.cache_rows.value) return {named.index, a.page_size.divide(key)[1], named.exists};
  const auto [page, row] = a.cache_rows.divide(max(named.index, 0));
  return {page, row, named.exists};
}

Slot slot_of(const Arguments& a, const Sequence& sequence, Value key) {
  const Value entry = a.cache_rows.value ? key : a.page_size.quotient(key);
  return slot_of(a, page_at(a, sequence, entry), key);
}

Found look_up(const Arguments& a, const Sequence& sequence, const RowRange& rows, Value row) {
  if (a[Role::Table] && holds_keys(rows.role))
    return in_cache(a, sequence, rows, row, entry_for(a, sequence, rows, row));
  const auto [token, head] = token_and_head(a, rows, row);
  return {a[rows.role].offset({sequence.batch, head, first_token(sequence, rows.role) + token}),
          row < rows.end};
}

Window window_of(const Arguments& a, const Sequence& sequence, const RowRange& rows,
                 const Team& team, const Layout& layout, Lookahead* ahead) {
  const bool paged = a[Role::Table] && holds_keys(rows.role);
  if (!rows.map && (paged || rows.packed || layout.shape()[1] > kMaxTileExtent))
    return gathered(a, sequence, rows, team, layout, paged ? ahead : nullptr);
  Builder& b = team.builder();
  const TensorView& view = a[rows.role];
  const Value column = rows.column ? rows.column : b.integer(0);
  if (rows.map) {
    const Value first = holds_keys(rows.role) ? sequence.keys.uncut(rows.first) : rows.first;
    return {view.dtype(), layout.shape(), view.form,
            {},           rows.map,       {column, first, rows.head, sequence.batch}};
  }
  const TensorView matrix{
      view.pointer({sequence.batch, rows.head, first_token(sequence, rows.role)}),
      view.form,
      {rows.end, b.integer(rows.dim)},
      {view.strides[2], view.strides[3]}};
  return matrix.window({rows.first, column}, layout.shape());
}

// The swizzle keeps each piece within its row.
void clear_rows(const Team& team, const SharedTile& tile, Value first) {
  constexpr int kGroup = 128, kFirstBarrier = 8;  // the pipeline has those before it
  Builder& b = team.builder();
  const SharedLayout& layout = tile.layout;
  const Value zeros = b.zero(ir::Type::vector(DType::I32, 4));
  b.loop(first * layout.pitch() + team.thread() % kGroup * kChunkBytes,
         b.integer(layout.panel_bytes()), b.integer(int64_t{kGroup} * kChunkBytes), {},
         [&](Value byte) {
           for (int panel = 0; panel < layout.panels(); ++panel)
             b.op(Opcode::Store, {ir::advance(tile.base, byte), zeros},
                  {tile.offset + panel * layout.panel_bytes(), kChunkBytes});
         });
  b.op(Opcode::FenceAsync);
  b.op(Opcode::SyncNamed, {team.group(kGroup) + kFirstBarrier}, {kGroup});
}

RowWriter::RowWriter(const Team& team, const Spec& spec) : team_(team) {
  Builder& b = team.builder();
  const int size = spec.config.tile[0] * kStagedColumns * bytes(spec.dtype());
  if (spec.specialized() && !spec.has(Role::Parts) &&
      round_up(b.lds_mark(), 1024) + size <= team.target().lds_bytes)
    lds_ = b.allocate_lds(size, 1024);
}

void RowWriter::write(const Arguments& a, const Sequence& sequence, const RowRange& rows,
                      const Tile& tile) const {
  if (!lds_) return store(team_, window_of(a, sequence, rows, team_, tile.layout()), tile);
  Builder& b = team_.builder();
  // The rows of a group of waves are its own, or else each group has its own columns of them.
  const int rows_held = std::min(tile.shape()[0], team_.threads() / 2);
  const Shape piece = {rows_held, team_.threads() / 2 / rows_held * kStagedColumns};
  const SharedTile staging{lds_, 0, SharedLayout::for_tma(piece, 1, tile.dtype())};
  const Layout lines({{8, 1, 8},
                      {4, 0, 1},
                      {piece[0] / 16, 0, 16},
                      {piece[1] / kStagedColumns, 1, kStagedColumns}},
                     {{8, 1, 1}, {4, 0, 4}});
  std::vector<Tile> pieces;
  for (int column = 0; column < tile.shape()[1]; column += piece[1]) {
    b.op(ir::opcode("sync_wave"));
    // The columns that a last piece lacks are past the head size, and are not written.
    const int left = tile.shape()[1] - column;
    const int width = tile.shape()[1] % piece[1] == 0 ? piece[1] : 16;
    for (int first = 0; first < std::min(left, piece[1]); first += width)
      store(team_, staging, tile.slice({0, column + first}, {piece[0], width}), {0, first});
    b.op(ir::opcode("sync_wave"));
    pieces.push_back(load(team_, staging, lines));
  }
  const Tile moved = joined(pieces, {tile.shape()[0], round_up(tile.shape()[1], piece[1])});
  store(team_, window_of(a, sequence, rows, team_, moved.layout()), moved);
}

MappedWriter::MappedWriter(const Team& team, const Spec& spec, int panels)
    : team_(team), panels_(panels) {
  staging_.layout =
      SharedLayout::for_tma({spec.config.tile[0], panels * kStagedColumns}, 1, spec.dtype());
  staging_.base = team.builder().allocate_lds(staging_.layout.size_bytes(), 1024);
}

void MappedWriter::write(const Sequence& sequence, const RowRange& rows, const Tile& tile) const {
  Builder& b = team_.builder();
  const int lanes = team_.target().wave_size;
  const Value row = team_.thread() / lanes * kBox[1];
  const Value own = ir::advance(staging_.base, row * staging_.layout.pitch());
  const auto [height, columns] = tile.shape();
  for (int first = 0; first < columns; first += panels_ * kStagedColumns) {
    const int end = std::min(first + panels_ * kStagedColumns, columns);
    drain();
    b.op(ir::opcode("sync_wave"));
    for (int column = first; column < end; column += 16)
      store(team_, staging_, tile.slice({0, column}, {height, 16}), {0, column - first});
    b.op(Opcode::FenceAsync);
    b.op(ir::opcode("sync_wave"));
    b.when(equal(team_.thread() % lanes, 0), [&] {
      for (int column = first; column < end; column += kStagedColumns) {
        const std::array at = {rows.column ? rows.column + column : b.integer(column),
                               rows.first + row, rows.head, sequence.batch};
        b.op(Opcode::TmaStore, {rows.map, ir::pack(at),
                                ir::advance(own, staging_.layout.offset({0, column - first}))});
      }
    });
  }
}

void MappedWriter::drain() const { team_.builder().op(Opcode::TmaStoreWait, {}, {0}); }

void write_in_lines(const Team& team, const Arguments& a, const Sequence& sequence,
                    const RowRange& rows, const Tile& tile) {
  const Shape piece = {tile.shape()[0], std::gcd(tile.shape()[1], kStagedColumns)};
  const Layout lines = Layout::spread(piece, 1, 8, team.threads());
  std::vector<Tile> pieces;
  for (int column = 0; column < tile.shape()[1]; column += piece[1])
    pieces.push_back(relayout(team, tile.slice({0, column}, piece), lines));
  const Tile moved = joined(pieces, tile.shape());
  store(team, window_of(a, sequence, rows, team, moved.layout()), moved);
}

}  // namespace rocke::attention
