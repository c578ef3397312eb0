// Places other work between a wave's matrix instructions. A wave that has its SIMD to itself issues
// in order, so the matrix unit stays busy only if no gap holds more than one product can hide:
//
//   matrix unit   |  product 0  |  product 1  |  product 2  |
//   wave          |0| a a b b b |1| a c c r   |2| c c c c r |
//
// Each strand is a list of tasks that keep their order. A gap takes the tasks that are due, and
// then those that are due soonest, while it has room. Fences keep LLVM to that order.
#pragma once

#include <deque>
#include <functional>

#include "tile/team.h"

namespace rocke::attention {

class Weave {
 public:
  // Gap n comes before product n, and the last gap after them all.
  struct Task {
    int ready, due;  // its first and last gap
    int slots;       // of issue, each of four cycles
    std::function<void()> build;
    // Those until the vector unit is free again, if not `slots`. Tasks that leave it alone and come
    // last in a gap can then run beside an exponential.
    int vector = -1;
  };
  using Strand = std::deque<Task>;

  // A product hides this many slots.
  Weave(const tile::Team& team, int slots) : team_(team), slots_(slots) {}

  // Within a gap, strands come in the order in which they were made.
  Strand& strand() { return strands_.emplace_back(); }
  void build(const std::vector<std::function<void()>>& products);

 private:
  const tile::Team& team_;
  int slots_;
  std::deque<Strand> strands_;
};

// Has a value of whole words computed by this point, and not where it is first used. The second is
// for one that is the same in all lanes, and keeps LLVM from deriving loop counters from it.
ir::Value here(ir::Value word);
ir::Value uniform_here(ir::Value words);

}  // namespace rocke::attention
