// Which weights dropout keeps. That depends on the seed, the offset, the sequence, the head, the
// query and the key, and on no tile or target.
//
// One run of Philox gives a word of 32 decisions, for a patch of 4 queries and 8 keys:
//
//                      key 8m + j
//   query 16n + 2i         bit 4j
//   query 16n + 2i + 1     bit 4j + 1
//   query 16n + 2i + 8     bit 4j + 2
//   query 16n + 2i + 9     bit 4j + 3
//
// A decision compares a random number of 40 bits with `keep`. Each of its first 8 bits is the
// decision's bit of another word of the run, so 8 instructions compare all 32 numbers. The last 32
// bits settle one tie in 256, and are shared by the patch.
//
// The lanes that hold parts of the same patches each make one of them, and then exchange halves
// until each has a word of its own elements. So no bit is made twice, whichever side is the rows.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// A tile's first query is a multiple of this, and so is its first key unless there are key ranges.
inline constexpr int kDropoutGrain = 16;

// A thread's decisions for a tile, a bit each.
struct KeepMask {
  // As i1.
  Value at(int slot) const;
  // With zeros in the places that are dropped. The tile is of f32.
  tile::Tile apply(const tile::Tile& tile) const;

  std::vector<Value> words;
  std::vector<int> places;  // by slot: 32 * word + bit
};

class Dropout {
 public:
  // The spec of the arguments has dropout.
  Dropout(const tile::Team& team, const Arguments& arguments, const Sequence& sequence);

  // For scores in `layout`, whose rows are of `side`. `query` and `key` are the tile's first, as
  // the sequence's spans count them. The words are computed here, and not where they are used.
  // Whole waves must ask.
  KeepMask mask(const tile::Layout& layout, Side side, Value head, Value query, Value key) const;

 private:
  Value patch(Value head, Value query, Value eighth_key) const;

  const tile::Team& team_;
  const Arguments& a_;
  Value keys_before_;  // the sequence's range; left out if there is none
  std::array<Value, 2> stream_;
};

}  // namespace rocke::attention
