// The time of a workload on a card.
//
// Memory answers more slowly the busier it is, and workgroups that wait longer ask less of it. The
// power limit lowers the clock the more is done in a second, and a lower clock does less. The time
// is where both settle.
#pragma once

#include <array>
#include <string_view>

#include "emulator/timing/cards.h"
#include "emulator/timing/workload.h"

namespace rocke::emu {

enum class Resource : uint8_t { Products, Vector, Lds, L2, Hbm, Atomics };
constexpr size_t kResourceCount = 6;

// "products", "LDS", ...
std::string_view name(Resource resource);

struct Prediction {
  double seconds = 0;
  double launch_seconds = 0;  // the part that goes to starting it and to fetching its code
  double gigahertz = 0;
  int latency = 0;  // of memory in cycles, in its longest phase
  // The part of the rest for which each is busy. For a compute unit's, that is while it has work.
  std::array<double, kResourceCount> use{};

  double cycles() const { return (seconds - launch_seconds) * gigahertz * 1e9; }
  // "launch" if that takes half of the time, else a resource that is mostly busy, else "latency".
  std::string_view bound() const;
};

Prediction predict(const Workload& workload, const Gpu& gpu,
                   const Calibration& calibration = kFitted);

}  // namespace rocke::emu
