// What a kernel's code says of it: its loops, from its control-flow graph, and its mix of
// instructions. They are named by their position in the code.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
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

// Instructions by kind. It goes by their names, so it also knows those that the emulator lacks.
// "mfma", "valu", "ds_read", ...: a field of rocke.analysis.IsaStats.
std::string_view kind_of(const isa::Instruction& instruction);

}  // namespace rocke::analysis
