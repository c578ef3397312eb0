// Chooses the layouts that a program leaves free, so that few tiles are converted, and those few
// outside its loops. It works on a graph, which one run of the program records: layout_sites.h.
//
//   x = q.load(...) * 2               site 0      a load, which prefers wide runs
//   bias = b.load(...)[:, None]       site 1
//   sums = zeros(...)
//   for ...:                          site 2      `sums`, as the loop carries it
//       sums = mma(x, k, sums)
//   out.store(..., sums + bias)
//
// A tile that is computed from others makes no site. It is tied to one of theirs, by rules such as
// "transposed" or "collapsed along axis 1". Each use of a tile is an edge:
//
//       has                 needs                     weight
//   a   site 0              the product's layout A    its bytes
//   b   site 2              the product's layout C    its bytes, 16 times for the loop
//   c   layout C            site 2                    the same, at the end of each round
//   d   site 1, transposed  site 2, collapsed         its bytes
//   e   site 0              wide runs                 a small part of its bytes
//
// An edge costs its weight while its ends differ. The pass takes the heaviest such edge, b, and
// moves site 2 to C. That mends c, and leaves d to mend next, so site 1 moves to C's rows. Then a
// moves site 0 to A, which breaks e. To mend e would break a, which weighs more, so that is all.
#pragma once

#include <cstdint>

#include "lang/tied_layout.h"

namespace rocke::lang {

// The elements of a tile that one thread may hold.
inline constexpr int kMostSlots = 512;

struct LayoutUse {
  TiedLayout has, needs;
  int64_t weight;
  // Nothing is converted if it is not met. It may move the site that `has`, but never the other.
  bool is_preference = false;
};

// `sites` has the layouts to start from. A site is moved only if that lowers the cost.
std::vector<Layout> infer_layouts(std::vector<Layout> sites, const std::vector<LayoutUse>& uses);

// What it becomes when the sites have these layouts, unless a rule has no answer.
std::optional<Layout> resolved(const TiedLayout& layout, const std::vector<Layout>& sites);

}  // namespace rocke::lang
