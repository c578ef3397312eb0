// The cycle model: replays the trace of one of a launch's workgroups on one compute unit, with
// as many copies of it side by side as the launch puts there.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "emulator/arch.h"
#include "emulator/cycle/constants.h"
#include "emulator/op.h"
#include "emulator/trace.h"

namespace rocke::emu {

// LDS bank conflicts. The banks serve a wave in phases, each a fixed group of lanes that depends on
// the instruction. A phase takes one cycle for each distinct word that its busiest bank must give.
//
// `addresses` is laid out as in Addresses, and is empty for a permute, which touches no bank.
BankUse count_bank_cycles(const Arch& arch, int wave_size, const Op& op, uint64_t exec,
                          std::span<const uint32_t> addresses);

// [profiler] Each time a SIMD issues, it takes at most one instruction for each of these, and each
// from a different wave. Waits, barriers and s_nop need none.
enum class Port : uint8_t { None, Vector, Scalar, Lds, Memory, Branch };

// What one instruction takes of a SIMD, whatever surrounds it.
struct Cost {
  Port port = Port::None;
  int issue = 0;               // until the wave may issue again
  int vector = 0;              // the vector ALU is taken
  int matrix = 0;              // the matrix unit is taken
  int latency = 0;             // until an ALU's result may be read
  bool avoids_matrix = false;  // cannot run beside a matrix instruction

  int least() const { return std::max({issue, vector, matrix}); }
};

Cost cost_of(const Op& op, const Program& program);

// Why a wave could not issue its next instruction.
enum class Stall : uint8_t {
  None,
  MatrixUnit,
  VectorAlu,
  Dependency,   // on the result of an ALU
  OtherWave,    // took the issue port
  LdsWait,      // at a wait, for LDS
  LdsQueue,     // the queue to LDS is full
  MemoryWait,   // at a wait, for vector memory
  MemoryQueue,  // the queue to vector memory is full
  ScalarWait,   // at a wait, for a scalar load
  Barrier,
};
constexpr size_t kStallCount = 11;

// "matrix_unit", "lds_wait", ...
std::string_view name(Stall stall);

// One step of a wave. It stalled from the end of the step before until `start`.
struct Slot {
  Cycle start = 0;
  uint16_t cycles = 0;        // that it kept the wave from issuing
  Stall stall = Stall::None;  // the longest, if there were several
  Stall last_stall = Stall::None;

  Cycle end() const { return start + cycles; }
};

struct WaveSchedule {
  int workgroup = 0, wave = 0, simd = 0;
  std::vector<Slot> slots;  // one for each step of the wave's trace
};

struct UnitSchedule {
  std::vector<Cost> costs;          // of each op
  std::vector<WaveSchedule> waves;  // oldest first
  Cycle cycles = 0;                 // until the last store is complete
};

// An access that misses the nearest cache takes `latency` cycles once it has left the queue.
UnitSchedule schedule_workgroups(const LaunchTrace& trace, int copies, int latency);

}  // namespace rocke::emu
