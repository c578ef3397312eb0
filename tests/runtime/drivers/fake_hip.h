// A stand-in for libamdhip64 whose GPUs are emulators. It answers as the source of ROCm's CLR does.
// A stream does its work only when something waits for it, so a missing wait shows.
//
// Its GPUs are a gfx942, a gfx1201, a gfx90a and a gfx908, which runs nothing. FAKE_HIP_GPUS names
// others, each with its real compute units: "gfx942=38 gfx1100=84".
#pragma once

#include <vector>

#include "support/launch.h"

namespace rocke::testing {

struct FakeHip {
  struct Launched {
    int device;
    void* stream;
    Dim3 grid;
  };

  int version = 60342134;
  int current_device = 0;
  int last_error = 0;
  int load_error = 0;      // that hipModuleLoadData gives
  int function_error = 0;  // that hipModuleGetFunction gives
  int live_objects = 0;    // modules, allocations and events
  std::vector<Launched> launches;
  void* last_function = nullptr;  // that hipModuleGetFunction gave
};

FakeHip& fake_hip();

// hipModuleOccupancyMaxActiveBlocksPerMultiprocessor of the last function; -1 for an error.
int hip_occupancy(int threads);

}  // namespace rocke::testing
