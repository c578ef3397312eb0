// What must come before what, in a stretch of code with no label or branch.
#pragma once

#include "machine/flow.h"
#include "machine/kernel.h"

namespace rocke::machine {

// What the scheduler expects an instruction to cost one wave, in cycles. These are estimates: a
// wrong one makes code slower, never wrong.
struct Timing {
  int issue = 0;    // until the wave can issue again
  int busy = 0;     // until its unit takes the wave's next one, with the other SIMDs as busy
  int vector = 0;   // until the vector ALU is free
  int latency = 0;  // until its result can be used
};

Timing timing_of(const Kernel& kernel, const Instruction& instruction);

// The cycles of one issue slot.
inline int slot_cycles(const Kernel& kernel) { return kernel.rules().latencies.slot; }

// The unit that does the work, also of a copy.
Unit unit_of(const Instruction& instruction);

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
