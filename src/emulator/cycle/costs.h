// What one instruction takes of a SIMD, whatever surrounds it.
#pragma once

#include <cstdint>

#include "emulator/cycle/constants.h"
#include "emulator/instruction_info.h"

namespace rocke::emu {

// [profiler] Each time a SIMD issues, it takes at most one instruction for each of these, and each
// from a different wave. Waits, barriers and s_nop need none.
enum class Port : uint8_t { None, Vector, Scalar, Lds, Memory, Branch };

struct Cost {
  Port port = Port::None;
  int issue = 0;               // until the wave may issue again
  int vector = 0;              // the vector ALU is taken
  int matrix = 0;              // the matrix unit is taken
  int latency = 0;             // until an ALU's result may be read
  bool avoids_matrix = false;  // cannot run beside a matrix instruction
};

Cost cost_of(const InstructionInfo& op, const Arch& arch, int wave_size);

}  // namespace rocke::emu
