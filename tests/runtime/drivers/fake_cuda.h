// A stand-in for libcuda with two Hopper GPUs and an Ampere. It runs no kernel: it applies the
// driver's documented rules and records what it was asked to do.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/launch.h"

namespace rocke::testing {

struct FakeCuda {
  struct Launched {
    int device;
    void* stream;
    Dim3 grid, block, cluster;
    unsigned shared_bytes;
    bool starts_early;
    std::vector<std::vector<uint8_t>> values;
  };
  // What the stand-in writes into a CUtensorMap.
  struct Map {
    uint64_t address, shape[2], stride;
    uint32_t box[2];
    int type, swizzle, fill;
  };

  int version = 12080;        // unless FAKE_CUDA_VERSION is set
  bool nothing_fits = false;  // occupancy queries answer 0
  std::vector<int> contexts;  // the thread's stack, as device indices
  std::vector<Launched> launches;
  void* capturing = nullptr;  // a stream
  bool capture_spoiled = false;
  int live_objects = 0;  // modules, allocations and events
  int occupancy_queries = 0;
  uint64_t bytes_copied = 0;
};

FakeCuda& fake_cuda();

}  // namespace rocke::testing
