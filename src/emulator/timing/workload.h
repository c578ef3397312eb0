// What a launch asks of a GPU, in cycles and bytes. No fitted constant has gone into it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace rocke::emu {

// Over the whole launch.
struct Traffic {
  struct Bytes {
    double l2 = 0, fabric = 0, memory = 0;  // as traffic.h draws them
  };
  Bytes read, written;
  double atomic_bytes = 0;  // the part of written.l2

  void scale(double factor) {
    for (Bytes* bytes : {&read, &written})
      *bytes = {bytes->l2 * factor, bytes->fabric * factor, bytes->memory * factor};
    atomic_bytes *= factor;
  }
};

// A compute unit is scheduled with each of these latencies of memory, in cycles.
constexpr std::array<int, 5> kLatencies = {256, 640, 1280, 2560, 5120};
using CyclesByLatency = std::array<double, kLatencies.size()>;

// The part of a launch in which the GPU is about equally full. Its last round is often another.
struct Phase {
  double share = 0;  // of the launch's work
  double units = 0;  // that are busy
  CyclesByLatency cycles{};
};

// Matrix instructions draw power by the type of their factors.
enum class Factors : uint8_t { Float16, Float8, Integer, Float4 };
using ByFactors = std::array<double, 4>;

struct Workload {
  std::vector<Phase> phases;
  Traffic traffic;
  // Cycles for which a compute unit's resource is busy, summed over the units.
  double matrix = 0, vector = 0, lds = 0, link = 0;  // the last is its link to L2
  ByFactors flops{};                                 // of matrix instructions
  double code_bytes = 0;                             // that the longest workgroup executes
};

}  // namespace rocke::emu
