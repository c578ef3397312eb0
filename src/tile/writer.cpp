#include "tile/writer.h"

#include <numeric>

#include "support/error.h"

namespace rocke::tile {
namespace {

// The largest piece of at most `most` elements, or else the smallest. Rows are kept whole longest.
Shape piece_within(const Layout& layout, int inner, int most) {
  Shape piece = layout.shape();
  for (const int axis : {1 - inner, inner}) {
    Shape smaller = piece;
    for (; smaller[axis] > 0 && piece[0] * piece[1] > most; --smaller[axis])
      if (layout.shape()[axis] % smaller[axis] == 0 && layout.divides_into(smaller))
        piece = smaller;
  }
  return piece;
}

}  // namespace

WriterPlan::WriterPlan(const Target& target, StorePath path, const Layout& layout, DType dtype,
                       int inner, int lds_budget)
    : path(path), piece(layout.shape()) {
  // An epilogue's own operands need registers beside the piece.
  constexpr int kMostSlots = 32;
  const int most = kMostSlots * layout.thread_count();
  if (path == StorePath::Direct) {
    piece = piece_within(layout, inner, most);
    return;
  }
  if (path == StorePath::Tma) {
    if (!target.has(Feature::Tma)) fail("{} has no TMA.", target.name);
    // Two pieces are staged. Within a budget, one is a single narrow panel if need be.
    int row_bytes = lds_budget > 0 ? std::gcd(piece[inner] * bytes(dtype), 128) : 128;
    if (inner == 0) {
      const int fitting = lds_budget / 2 / bytes(dtype);
      piece = piece_within(layout, inner, std::min(most, fitting));
    } else {
      while (lds_budget > 0 && row_bytes > 32 &&
             piece[0] * std::min(2 * row_bytes, piece[1] * bytes(dtype)) > lds_budget)
        row_bytes /= 2;
    }
    staging = SharedLayout::for_tma(piece, inner, dtype, row_bytes);
    if (inner == 1) piece[1] = row_bytes / bytes(dtype);
    staging.shape = piece;
    if (!layout.divides_into(piece) || staging.rows() > 256)
      fail("TMA cannot store the layout {} in {}x{} pieces.", to_string(layout), piece[0],
           piece[1]);
    const int whole = layout.shape()[0] * layout.shape()[1] * bytes(dtype);
    staged_whole = whole <= lds_budget;
    lds_bytes = staged_whole ? whole : 2 * staging.size_bytes();
    return;
  }
  const int fitting = lds_budget / bytes(dtype);
  piece =
      piece_within(layout, inner, path == StorePath::Shuffle ? std::min(most, fitting) : fitting);
  rows = Layout::spread(piece, inner, kChunkBytes / bytes(dtype), layout.thread_count());
  staging = swizzled_for(target, SharedLayout::plain(piece, inner, dtype),
                         {plan_access(target, layout.piece(piece), inner, dtype, Direction::Store),
                          plan_access(target, rows, inner, dtype, Direction::Load)});
  lds_bytes = staging.size_bytes();
}

Writer::Writer(const Team& team, WriterPlan plan) : team_(team), plan_(std::move(plan)) {
  if (plan_.lds_bytes > 0) lds_ = team.builder().allocate_lds(plan_.lds_bytes, 1024);
}

void Writer::write(const TensorView& to, const Point& origin, const Tile& tile,
                   const Epilogue& epilogue) const {
  write([&](const Point& at, Shape shape) { return to.window(at, shape); }, origin, tile, epilogue);
}

void Writer::write(const Destination& to, const Point& origin, const Tile& tile,
                   const Epilogue& epilogue) const {
  write_pieces(to, origin, tile,
               [&](const Tile& piece, Coord within) { return epilogue(piece, origin + within); });
}

void Writer::write_pieces(const Destination& to, const Point& origin, const Tile& tile,
                          const std::function<Tile(const Tile&, Coord)>& epilogue) const {
  const SharedTile staging{lds_, 0, plan_.staging};
  if (plan_.staged_whole) {
    wait_for_tma();
    team_.sync();
  }
  int index = 0;
  for (int row = 0; row < tile.shape()[0]; row += plan_.piece[0]) {
    for (int column = 0; column < tile.shape()[1]; column += plan_.piece[1], ++index) {
      const Point at = origin + Coord{row, column};
      const Tile piece = epilogue(tile.slice({row, column}, plan_.piece), {row, column});
      const Window window = to(at, plan_.piece);
      if (plan_.path == StorePath::Direct) {
        store(team_, window, piece);
      } else if (plan_.path == StorePath::Tma) {
        write_by_tma(window, piece, index);
      } else {
        store(team_, staging, piece);
        team_.sync();
        if (plan_.path == StorePath::Shuffle)
          store(team_, window, load(team_, staging, plan_.rows));
        else
          copy_elements(team_, staging, window);
        team_.sync();
      }
    }
  }
  // The next write starts in the first buffer, so that must not be the one still being read.
  if (plan_.path == StorePath::Tma && !plan_.staged_whole && index % 2 == 1) {
    wait_for_tma();
    team_.sync();
  }
}

Tile Writer::shuffled(const Tile& piece) const {
  const SharedTile staging{lds_, 0, plan_.staging};
  store(team_, staging, piece);
  team_.sync();
  const Tile rows = load(team_, staging, plan_.rows);
  team_.sync();
  return rows;
}

// Where two buffers take turns, the barrier says both that this one is written and that the copy
// out of the other is done.
void Writer::write_by_tma(const Window& to, const Tile& piece, int index) const {
  Builder& b = team_.builder();
  if (!plan_.staged_whole) index %= 2;
  const SharedTile staging{lds_, index * plan_.staging.size_bytes(), plan_.staging};
  store(team_, staging, piece);
  b.op(Opcode::FenceAsync);
  if (!plan_.staged_whole) wait_for_tma();
  team_.sync();
  b.when(equal(team_.thread(), 0), [&] {
    std::array<Value, 4> at = to.map_origin;
    for (int panel = 0; panel < staging.layout.panels(); ++panel, at[0] = at[0] + plan_.box()[0])
      b.op(Opcode::TmaStore, {to.map, ir::pack(at),
                              ir::advance(staging.start(), panel * staging.layout.panel_bytes())});
  });
}

void Writer::wait_for_tma() const { team_.builder().op(Opcode::TmaStoreWait, {}, {0}); }

void Writer::finish() const {
  if (plan_.path == StorePath::Tma) wait_for_tma();
}

}  // namespace rocke::tile
