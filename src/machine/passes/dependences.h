// What must come before what, in a stretch of code with no label or branch.
#pragma once

#include "machine/flow.h"
#include "machine/passes/timing.h"

namespace rocke::machine {

struct Dependences {
  struct Edge {
    int to, latency;
  };

  struct Node {
    Unit unit;
    Timing timing;
    std::vector<Edge> successors;
    int predecessors = 0;
    // Cycles from its issue to the end, by the longest chain of results and busy units.
    int height = 0;
    std::vector<int> reads, writes;  // values
  };

  // What one write, or the code before, left in one cell.
  struct Value {
    File file;
    int writer = -1;
    std::vector<int> readers;
    bool outlives = false;
  };

  // `live` is what is live after the code. `current` is scratch space: -1 for every cell.
  Dependences(const Kernel& kernel, std::span<const Instruction> code, const Cells& cells,
              const Bits& live, std::vector<int>& current);

  // Without `loads_count`, nothing is gained by finishing an access to global memory early.
  void measure_heights(bool loads_count);

  std::vector<Node> nodes;
  std::vector<Value> values;

 private:
  void link(int from, int to, int latency);
  void order_memory(std::span<const Instruction> code);
};

// Waits and barriers, which hold only memory accesses in place.
bool is_synchronization(const Instruction& instruction);

// What no instruction moves across.
bool is_boundary(const Instruction& instruction);

// The most instructions that one may move past, which bounds the time to schedule a long block.
inline constexpr int kReach = 512;

}  // namespace rocke::machine
