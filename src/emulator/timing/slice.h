// The part of a program that decides where its waves go, or also which addresses they touch. It is
// a few percent of a GEMM, so the time model can follow many workgroups of a large launch.
//
// A slice stops at matrix instructions: one whose result is needed gives zeros.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/program.h"
#include "emulator/wave.h"

namespace rocke::emu {

enum class Goal : uint8_t { Path, PathAndAddresses };

struct ProgramSlice {
  std::vector<uint32_t> next;     // for each op, the first needed one from there on
  std::vector<uint16_t> written;  // the registers that needed ops write
  bool uses_lds = false, uses_scratch = false;

  bool needs(uint32_t op) const { return next[op] == op; }
};

// A branch, a barrier, or an op after which the wave does not go on. Every slice has these.
bool ends_run(const Op& op);

// Writes `value` to the op's results in every active lane.
void set_result(Wave& wave, const Op& op, uint64_t value);

// For an op of a slice that is no barrier and touches no memory.
void run_in_slice(Wave& wave, const Op& op);

// `masked` marks the ops that have been seen to run with some lanes off, and so may leave part of
// a register's old value in place. The slice holds for as long as no other op does.
ProgramSlice find_slice(const Program& program, Goal goal, const std::vector<bool>& masked);

}  // namespace rocke::emu
