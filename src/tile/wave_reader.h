// The way in for what the epilogue of a WaveWriter reads: matrices with the result's type and
// layout. Each wave fetches its own rows by TMA, one piece ahead, and has a barrier of its own:
//
//   before the products    piece 0 to LDS
//   for piece i            wait, piece i to registers, piece i + 1 to LDS
//
// Unlike trailers these take no room in the pipeline's ring, so however many there are, they do not
// hold up another team's products.
#pragma once

#include "tile/wave_writer.h"

namespace rocke::tile {

class WaveReader {
 public:
  // The window of an input that starts `within` the tile.
  using Source = std::function<Window(const Point& within, Shape shape)>;

  // Of `inputs` beside that writer, which is one whose rows are contiguous.
  static int lds_bytes(const WaveWriterPlan& writer, int inputs);
  // Allocates the LDS. The writer's plan must outlive this.
  WaveReader(const Team& team, const WaveWriterPlan& writer, int inputs);

  // For each tile, well before its first piece is needed.
  void start(std::vector<Source> sources, Shape tile);
  // Each input's next piece, in the writer's order. Every piece of the tile must be taken.
  std::vector<Tile> take(const Layout& layout);

 private:
  Value wave() const;
  Value barrier() const;
  SharedTile buffer(size_t input) const;
  Window window(size_t input, int piece) const;
  int pieces() const;
  void request(int piece) const;

  const Team& team_;
  const WaveWriterPlan& writer_;
  const int inputs_;
  Value lds_;
  std::vector<Source> sources_;
  Shape tile_{};
  int next_ = 0;
};

}  // namespace rocke::tile
