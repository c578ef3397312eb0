// A chunk's products where each channel of the keys has a decay of its own. The decay from token j
// to a later token i then differs along the sum, so it has to be split between the two operands.
// Split at the chunk's start, one part would be the exponential of a large positive number. So each
// pair is split at a point between its two tokens, where both parts are products of decays:
//
//        j  0 1 2 3 4 5 6 7
//     i 0   .                   At level s, the chunk is in blocks of s tokens. A token of an odd
//       1   1 .                 block has decayed since the start of that block, and a token of an
//       2   2 2 .               even block until its end. One product of those serves all the pairs
//       3   2 2 1 .             that are marked s, and the rest of it is dropped.
//       4   4 4 4 4 .
//       5   4 4 4 4 1 .         With queries in the odd blocks of the left operand, that
//       6   4 4 4 4 2 2 .       product has Q K' below the diagonal and K K' above it.
//       7   4 4 4 4 2 2 1 .
//
// The rows of the atoms are dealt so that a lane has neighbouring tokens. The first levels then
// stay within a lane, and each of the others exchanges one number for each channel.
#pragma once

#include "kernels/delta/prefill.h"

namespace rocke::delta {

class ChannelDecays {
 public:
  using Tile = tile::Tile;

  // The team is one wave.
  ChannelDecays(const tile::Team& team, DType dtype);

  // [kChunk, the channels that one call of `add` takes]
  const tile::Layout& rows() const { return rows_; }
  // [kChunk, kChunk]
  Tile zeros() const { return Tile::filled(pairs_, team_.builder().real(0), 1); }

  struct Decayed {
    std::array<Tile, kDecayedTiles> tiles;  // in the operands' type
    Tile total;                             // one row: each channel's decay over the chunk
  };

  // Adds some channels to `sums`, but for its diagonal. The others are f32, and `decays` is exp(g).
  // A NaN may be lost in the rounding, but one in `decays` shows in `total`.
  Decayed add(Tile& sums, const Tile& k, const Tile& q, const Tile& decays) const;

 private:
  using Tokens = std::vector<ir::Value>;  // for each of a lane's, its channels as a vector

  tile::Layout dealt(const tile::Layout& layout, bool both_axes) const;
  Tile rounded(const Tokens& tokens) const;
  void add_level(Tile& sums, int level, const Tokens& left, const Tokens& right) const;

  const tile::Team& team_;
  DType dtype_;
  tile::Mma mma_;
  int own_;  // tokens of a lane
  tile::Layout rows_, pairs_;
};

}  // namespace rocke::delta
