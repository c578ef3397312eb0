// A stand-in for libamdhip64 whose GPUs are emulators: a gfx942 and a gfx1201, then a gfx90a and a
// gfx908 that run nothing. A stream does its work only when something waits for it, so a missing
// wait shows.
#pragma once

#include <vector>

namespace rocke::testing {

struct FakeHip {
  struct Launched {
    int device;
    void* stream;
  };

  int current_device = 0;
  int last_error = 0;
  int load_error = 0;      // that hipModuleLoadData gives
  int function_error = 0;  // that hipModuleGetFunction gives
  int live_objects = 0;    // modules, allocations and events
  std::vector<Launched> launches;
};

FakeHip& fake_hip();

}  // namespace rocke::testing
