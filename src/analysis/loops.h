// The loops of a kernel, from its control-flow graph.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "toolchain/decoder.h"

namespace rocke::analysis {

// Instructions are named by their position in the code.
struct Loop {
  uint32_t head = 0;
  std::vector<uint32_t> body;  // in order, inner loops included
  std::vector<uint32_t> own;   // those that are in no inner loop
};

struct ControlFlow {
  std::vector<bool> reached;  // from the entry, without following calls
  std::vector<Loop> loops;    // an inner loop comes before the one around it
};

ControlFlow find_loops(std::span<const isa::Instruction> code, uint32_t entry);

}  // namespace rocke::analysis
