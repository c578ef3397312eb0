// A sum of tiles that several workgroups of one launch have a term of. Each leaves its term in a
// slot of global memory and takes a ticket. The one with the last ticket adds all slots in their
// order. So no workgroup waits for another, and the bits do not depend on who was last.
//
//   workgroup 0    term | store | release, ticket 1
//   workgroup 1    term   | store | release, ticket 2, acquire | load 0, 1, 2 | the sum
//   workgroup 2   term | store | release, ticket 0
//
// The counter needs no clearing. While it is in use it holds a tag of 64 bits plus the tickets that
// are taken. A workgroup that finds anything else swaps the tag in, and the last one erases it.
#pragma once

#include "tile/tile.h"

namespace rocke::tile {

inline constexpr int kMostSharedTerms = 1 << 16;

class SharedSum {
 public:
  // The word that it needs in LDS. It may be one that a pipeline lends.
  static Value allocate(Builder& builder) { return builder.allocate_lds(4, 4); }

  // Starts to read the counter, so it is best made before the term is computed.
  SharedSum(const Team& team, Value lds, Value counter, Value terms);

  // `slots` has room for all terms, and this workgroup's is number `own`. If the result is true,
  // `tiles` have become the sum. The whole team calls it. The last loads up to `most_at_once` terms
  // before it adds any.
  Value add(Value slots, Value own, std::vector<Tile>& tiles, int most_at_once) const;
  // For a caller that stores and joins the terms by itself: whether this workgroup is the last to
  // have stored its own. It can then read them all. The whole team calls it.
  Value is_last() const;

 private:
  Value take_ticket() const;

  const Team& team_;
  Value lds_, counter_, terms_, seen_;
};

}  // namespace rocke::tile
