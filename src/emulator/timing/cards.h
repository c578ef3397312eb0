// The GPUs whose time the model gives, and its constants. Those of a Card are published. Those of
// the Calibration are fitted by tools/fit_gpu_model.py to times that AMD measured of its own
// kernels, and never to rocke's.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "emulator/arch.h"
#include "emulator/timing/workload.h"

namespace rocke::emu {

struct Calibration {
  double launch_seconds;          // of a kernel that does nothing
  double code_bytes_a_second;     // that come in when the instruction cache is cold
  double miss_seconds;            // that a miss in L2 adds when memory is idle
  double queue_seconds;           // the wait at a memory that is half busy
  double exposed_writes;          // the part of HBM's time on writes that no other work hides
  double power_exponent;          // power goes with this power of the clock
  double traffic_at_power_limit;  // past L2, as a part of HBM's peak

  // Rates at which a card reaches its power limit at its peak clock, by the bits of a factor.
  double mi300x_flops_16, mi300x_flops_8;
  double mi355x_flops_16, mi355x_flops_8, mi355x_flops_4;
  // In bytes a second. With several dies, atomics are done on the memory's side.
  double mi300x_atomics, mi355x_atomics;
  // The MI308X lowers its clock by the rate of its products alone.
  double mi308x_flops_8, mi308x_integer_ops;
};

extern const Calibration kFitted;

// The clock falls until the load, which is 1 at each of these rates, is no more than 1.
struct ClockLimit {
  ByFactors flops{};    // 0 if the clock is taken to hold
  double traffic = 0;   // as in Calibration; 0 if it adds no load
  double exponent = 1;  // the load goes with this power of the clock
};

struct Card {
  std::string_view name, arch;
  int compute_units, dies;
  double gigahertz;             // its peak
  double l2_bytes;              // of a die
  double l2_bytes_a_cycle;      // likewise
  double cache_bytes;           // on the memory's side
  double memory_bandwidth;      // its peak, in bytes a second
  bool measured = false;        // AMD has published times of it
  double atomic_bandwidth = 0;  // 0 if L2 does them
  ClockLimit limit;
};

// A card with any count of compute units. More take more dies, which share its memory and power.
struct Gpu {
  Card card;
  int compute_units = 0;
  int units = 0;  // that run a workgroup: on RDNA, pairs of compute units
  int dies = 0;

  bool calibrated() const { return card.measured && compute_units == card.compute_units; }
  // "modelled for the MI300X", and whether that is uncalibrated.
  std::string evidence() const;
};

// For a name such as "mi308x", in any case.
std::optional<int> units_of_card(std::string_view name);

Gpu find_gpu(const Arch& arch, int compute_units, const Calibration& calibration = kFitted);

}  // namespace rocke::emu
