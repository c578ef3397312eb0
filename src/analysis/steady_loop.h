// The main loop of a modelled launch, once it has settled.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string_view>

#include "emulator/cycle/compute_unit.h"

namespace rocke::analysis {

// Each figure is for one iteration of one wave: a mean over the waves that run the loop.
struct LoopInstruction {
  double count = 0;
  double cycles = 0;  // to issue
  std::array<double, emu::kStallCount> stalls{};
  double bank_cycles = 0, bank_conflicts = 0;
};

struct SteadyLoop {
  uint32_t head = 0;  // in Program::ops
  int iterations = 0;
  int iterations_measured = 0;
  double cycles = 0;  // an iteration
  double matrix_use = 0;
  std::map<uint32_t, LoopInstruction> instructions;  // by op
  // The cycles of an iteration in which a SIMD's matrix unit is idle, by what the wave that uses it
  // next is doing: the name of a Stall, or the kind of instruction that it is issuing.
  std::map<std::string_view, double> matrix_idle;
};

// The main loop is the one whose own instructions take a wave the longest to execute. The first
// quarter of its iterations and the last one are left out. Nothing if no loop ran twice.
std::optional<SteadyLoop> measure_main_loop(const emu::LaunchTrace& trace,
                                            const emu::UnitSchedule& schedule);

}  // namespace rocke::analysis
