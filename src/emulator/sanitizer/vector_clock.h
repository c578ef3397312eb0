// How far each stream of accesses has got, in any number of workgroups.
//
// A counter that every workgroup passes through gives each a clock of all those before it. So a
// clock is a tree whose nodes never change and are shared: a copy costs nothing, and a join costs
// as much as the two clocks differ.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace rocke::emu {

// The number of the latest access in each stream of one workgroup. A missing one is zero.
using Times = std::vector<uint32_t>;

// Takes the later of each pair.
void join_times(Times& times, const Times& other);

class VectorClock {
 public:
  VectorClock() = default;
  VectorClock(uint32_t workgroup, Times times);

  uint32_t at(uint32_t workgroup, uint32_t stream) const;
  void join(const VectorClock& other);

 private:
  struct Node;
  using Tree = std::shared_ptr<const Node>;
  static Tree joined(const Tree& a, const Tree& b);

  Tree root_;
};

}  // namespace rocke::emu
