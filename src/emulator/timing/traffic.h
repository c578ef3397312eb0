// How many bytes a launch moves between the levels of memory, from the addresses of a sample of
// workgroups that run at the same time.
//
//   compute unit <- l2 -> L2 of a die <- fabric -> memory-side cache <- memory -> HBM
//
// A line crosses the fabric once for each die that touches it, and comes from HBM once. The caches
// hold nothing at the start.
#pragma once

#include <array>
#include <map>
#include <unordered_map>
#include <vector>

#include "emulator/dispatch.h"
#include "emulator/timing/cards.h"
#include "emulator/timing/workload.h"

namespace rocke::emu {

// Numbers the bytes of a launch's arrays as if each were aligned, so that the model does not depend
// on where the host put them.
class ArrayMap {
 public:
  struct Array {
    uint64_t address = 0, bytes = 0, number = 0;

    uint64_t place(uint64_t at) const { return (number << 48) + at - address; }
  };

  explicit ArrayMap(const Dispatch& dispatch) : dispatch_(dispatch) {}
  // Nothing for the kernel's arguments, and for an address in no array.
  const Array* find(uint64_t address);

 private:
  const Dispatch& dispatch_;
  std::map<uint64_t, Array> arrays_;  // by address
};

// The nearest cache, as one workgroup finds it.
class FirstCache {
 public:
  static constexpr uint64_t kLine = 128, kTransfer = 64;

  // What one instruction asks of L2: lines for a load, and half lines for a write.
  struct Requests {
    const ArrayMap::Array* array = nullptr;
    std::array<uint64_t, 128> places;
    uint32_t count = 0, bytes = 0;  // of all of them, and of scratch
  };
  void access(Wave& wave, const Op& op, ArrayMap& arrays, Requests& requests);

 private:
  std::array<uint64_t, 256> lines_{};  // 32 KiB
};

class TrafficSample {
 public:
  // A wave is watched on `visits` visits to an op, and one line in `sparseness` is followed.
  TrafficSample(size_t ops, uint32_t visits, uint64_t sparseness);

  void add(int die, const Op& op, uint32_t visit, const FirstCache::Requests& requests);
  bool has(const Op& op) const { return ops_[op.index].all.accesses > 0; }
  double fabric_bytes() const { return fabric_bytes_; }

  // `executed` counts each op over the launch, and `by_a_wave` in one wave.
  Traffic total(const Program& program, const Gpu& gpu, std::span<const double> executed,
                std::span<const double> by_a_wave) const;

 private:
  struct Sum {
    double accesses = 0;
    Traffic::Bytes bytes;
  };
  // A loop's first iterations find what its prologue fetched, so later ones are summed apart too.
  struct OpSums {
    Sum all, late;
    const ArrayMap::Array* array = nullptr;
  };

  const uint32_t visits_;
  const uint64_t sparseness_;
  std::vector<OpSums> ops_;
  std::array<std::unordered_map<uint64_t, uint64_t>, 2> dies_;  // that read and wrote each place
  double fabric_bytes_ = 0;
};

// Adds bytes that pass through every level.
void add_unshared(Traffic& traffic, const Op& op, double bytes);

}  // namespace rocke::emu
