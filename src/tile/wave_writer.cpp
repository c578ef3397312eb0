#include "tile/wave_writer.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace rocke::tile {

WaveWriterPlan::WaveWriterPlan(const Target& target, const Layout& layout, DType dtype, int inner,
                               int teams, int lds_budget)
    : threads(target.wave_size * (inner == 1 ? 1 : 4)) {
  constexpr int kMostBuffers = 8;
  const auto [lanes, others] = split_digits(layout.threads(), threads);
  const int rows = threads / 2, size = bytes(dtype), writers = teams * count(others);
  const int columns = layout.shape()[1], fitting = lds_budget / writers / rows / size;
  int width = inner == 1 ? std::gcd(columns, 128 / size) : std::min(columns, 64);
  if (inner == 1) {
    while (width > fitting && width * size > 32 && width > 8) width /= 2;
  } else {
    // The quick store to LDS that transposes takes 16 columns.
    const int grain = std::gcd(columns, 16);
    while (width > grain && (width > fitting || columns % width != 0)) width -= grain;
  }
  piece = {rows * count(others), width};
  if (!target.has(Feature::Tma) || !layout.divides_into(piece) ||
      (count(others) > 1 && others != Digits{{count(others), 0, rows}}))
    fail("waves store by themselves only with TMA, and if each has 16 whole rows of the tile.");
  own = {lanes + Digits{{count(others), 0, 0}}, layout.piece(piece).slots()};
  staging =
      SharedLayout::for_tma(own.shape(), inner, dtype, std::min(own.shape()[inner] * size, 128));
  const int pieces = layout.slot_count() / own.slot_count();
  buffers = std::clamp(fitting / width, 1, std::min(pieces, kMostBuffers / staging.panels()));
  lds_bytes = writers * buffers * staging.size_bytes();
}

WaveWriter::WaveWriter(const Team& team, WaveWriterPlan plan)
    : team_(team),
      plan_(std::move(plan)),
      lds_(team.builder().allocate_lds(plan_.lds_bytes, 1024)) {}

void WaveWriter::write(const Writer::Destination& to, const Point& origin, const Tile& tile,
                       const PieceEpilogue& epilogue) const {
  write_several({to}, origin, tile, [&](const Tile& piece, Coord within) {
    return std::vector{epilogue(piece, within)};
  });
}

void WaveWriter::write_several(const std::vector<Writer::Destination>& to, const Point& origin,
                               const Tile& tile, const PieceResults& epilogue) const {
  Builder& b = team_.builder();
  constexpr int kFirstBarrier = 8;  // past those of a pipeline
  const SharedLayout& layout = plan_.staging;
  const int size = layout.size_bytes();
  const Value writer = team_.group(plan_.threads);
  const Value base = ir::advance(lds_, writer * (plan_.buffers * size));
  const Value first_row = origin[0] + writer % (team_.threads() / plan_.threads) * layout.shape[0];
  const auto sync = [&] {
    if (layout.inner == 1)
      b.op(ir::opcode("sync_wave"));
    else
      b.op(Opcode::SyncNamed, {writer + kFirstBarrier}, {plan_.threads});
  };
  // Several results would push the products' operands out of L2.
  const Opcode copy = to.size() > 1 ? ir::opcode("tma_store_once") : Opcode::TmaStore;
  int index = 0;
  const auto send = [&](const Tile& result, const Writer::Destination& where, Coord within) {
    const Tile piece = result.rearranged(tile.layout().piece(plan_.piece), 2);
    if (index == 0 || index >= plan_.buffers) {
      b.op(Opcode::TmaStoreWait, {}, {index == 0 ? 0 : (plan_.buffers - 1) * layout.panels()});
      sync();
    }
    const SharedTile staging{base, index++ % plan_.buffers * size, plan_.staging};
    store(team_, staging, {plan_.own, piece.chunks()});
    b.op(Opcode::FenceAsync);
    sync();
    const Window window = where({first_row + within[0], origin[1] + within[1]}, plan_.own.shape());
    b.when(equal(team_.thread() % plan_.threads, 0), [&] {
      std::array<Value, 4> at = window.map_origin;
      for (int panel = 0; panel < layout.panels(); ++panel, at[0] = at[0] + plan_.box()[0])
        b.op(copy, {window.map, ir::pack(at),
                    ir::advance(staging.start(), panel * layout.panel_bytes())});
    });
  };
  for (int column = 0; column < tile.shape()[1]; column += plan_.piece[1]) {
    for (int row = 0; row < tile.shape()[0]; row += plan_.piece[0]) {
      const Coord within = {row, column};
      const std::vector<Tile> results = epilogue(tile.slice(within, plan_.piece), within);
      for (size_t i = 0; i < to.size(); ++i) send(results.at(i), to[i], within);
    }
  }
}

void WaveWriter::finish() const { team_.builder().op(Opcode::TmaStoreWait, {}, {0}); }

}  // namespace rocke::tile
