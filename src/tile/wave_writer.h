// Writes a register tile by TMA with no barrier. Each wave stages its own rows in its own buffers,
// a piece at a time, and starts the copy itself:
//
//            piece 0   piece 2
//   wave 0  |_________|_________|      registers -> epilogue -> a buffer in LDS -> TMA
//   wave 1  |_________|_________|
//            piece 1   piece 3
//   wave 0  |_________|_________|
//   wave 1  |_________|_________|
//
// So a wave waits only for its own earlier copy out of the buffer that it needs next. If the
// result is contiguous along its columns, a wave's 16 rows are too short for a copy. Groups of four
// waves then do the same, each with a barrier of its own.
#pragma once

#include "tile/writer.h"

namespace rocke::tile {

// The result's rows in memory start and end on 16 bytes.
struct WaveWriterPlan {
  // The budget is for all teams. It takes more only where no piece is smaller.
  WaveWriterPlan(const Target& target, const Layout& layout, DType dtype, int inner, int teams,
                 int lds_budget);

  // Of the tensor map, innermost first.
  std::array<int, 2> box() const {
    return {staging.row_bytes / bytes(staging.dtype), staging.rows()};
  }

  int threads;           // of a wave, or of a group
  Shape piece;           // of the team
  Layout own;            // a wave's part of it
  SharedLayout staging;  // of that part
  int buffers = 1;       // of a wave
  int lds_bytes = 0;
};

// Turns the piece that starts `within` a tile into what is stored.
using PieceEpilogue = std::function<Tile(const Tile& piece, Coord within)>;

// The same, for an epilogue with several results of one type.
using PieceResults = std::function<std::vector<Tile>(const Tile& piece, Coord within)>;

class WaveWriter {
 public:
  // Allocates the LDS.
  WaveWriter(const Team& team, WaveWriterPlan plan);

  void write(const Writer::Destination& to, const Point& origin, const Tile& tile,
             const PieceEpilogue& epilogue) const;
  // Each result goes to its own destination.
  void write_several(const std::vector<Writer::Destination>& to, const Point& origin,
                     const Tile& tile, const PieceResults& epilogue) const;
  // Once, before the team leaves the kernel.
  void finish() const;

 private:
  const Team& team_;
  WaveWriterPlan plan_;
  Value lds_;
};

}  // namespace rocke::tile
