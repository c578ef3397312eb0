// Writes a large register tile to global memory, a piece at a time.
#pragma once

#include "tile/view.h"

namespace rocke::tile {

enum class StorePath : uint8_t {
  Direct,   // from the registers that hold it
  Shuffle,  // through LDS, so that each thread stores 16 consecutive bytes
  // Through LDS; the team goes on while the copy runs. TMA writes whole pieces of 16 bytes, also
  // where a row ends within one, so rows and tiles must start and end on such pieces.
  Tma,
  Elements,  // through LDS, then a loop of single elements: the least code, and slow
};

struct WriterPlan {
  // `lds_budget` is what it may use if it can; it takes more only where no piece is smaller.
  WriterPlan(const Target& target, StorePath path, const Layout& layout, DType dtype, int inner,
             int lds_budget);

  // Of the tensor map for TMA, innermost first.
  std::array<int, 2> box() const {
    return {staging.row_bytes / bytes(staging.dtype), staging.rows()};
  }

  StorePath path;
  Shape piece;
  SharedLayout staging;
  Layout rows;  // how a shuffled piece is read back
  int lds_bytes = 0;
  bool staged_whole = false;  // for TMA: each piece has a buffer, so none waits for a copy
};

class Writer {
 public:
  // Turns a piece that starts at `origin` into what is stored.
  using Epilogue = std::function<Tile(const Tile& piece, const Point& origin)>;

  // Where such a piece goes.
  using Destination = std::function<Window(const Point& origin, Shape shape)>;

  // Allocates the LDS.
  Writer(const Team& team, WriterPlan plan);

  void write(const TensorView& to, const Point& origin, const Tile& tile,
             const Epilogue& epilogue) const;
  void write(const Destination& to, const Point& origin, const Tile& tile,
             const Epilogue& epilogue) const;
  // For an epilogue that is told where the piece is within the tile.
  void write_pieces(const Destination& to, const Point& origin, const Tile& tile,
                    const std::function<Tile(const Tile& piece, Coord within)>& epilogue) const;
  // For Shuffle: a piece in the layout in which it would be stored.
  Tile shuffled(const Tile& piece) const;
  // Once, before the team leaves the kernel.
  void finish() const;

 private:
  void write_by_tma(const Window& to, const Tile& piece, int index) const;
  void wait_for_tma() const;

  const Team& team_;
  WriterPlan plan_;
  Value lds_;
};

}  // namespace rocke::tile
