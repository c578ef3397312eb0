// Which accesses to global memory come before what each wave of a workgroup does next.
//
// Within the workgroup, a barrier or an atomic passes on all that a wave knows. Another workgroup's
// access takes three steps: it is released there, an atomic read here observes the flag that was
// written after that, and an invalidation acquires it. memory_model.h has the instructions.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "emulator/sanitizer/flags.h"
#include "emulator/sanitizer/global_shadow.h"
#include "emulator/sanitizer/memory_model.h"
#include "emulator/sanitizer/vector_clock.h"

namespace rocke::emu {

struct Wave;

class HappensBefore {
 public:
  explicit HappensBefore(const MemoryModel& model) : model_(model) {}
  void reset(uint32_t workgroup, size_t waves);
  uint32_t workgroup() const { return workgroup_; }

  // How an earlier access stands to a wave, from the weakest order to the strongest.
  enum class Order : uint8_t {
    None,
    Observed,  // enough for an atomic
    Acquired,  // enough for any access that the nearest cache cannot answer
    Visible,
  };
  Order order(const Wave& wave, const AccessRecord& earlier, AccessStream stream) const;
  bool precedes(const Wave& wave, const AccessRecord& earlier, AccessStream stream) const;

  // The time of the wave's present access.
  uint32_t stamp(const Wave& wave);
  // Whether other waves may have heard of this access of the wave's own.
  bool is_published(const Wave& wave, uint32_t time) const;

  void arrive(const Wave& wave);
  void complete_barrier() { barrier_ = arriving_; }
  void pass_barrier(const Wave& wave);
  void lds_atomic(const Wave& wave, bool returns);
  void control_caches(const Wave& wave);
  // The wave's present access is atomic, or may be, and touches these places.
  void synchronize(const Wave& wave, std::span<const LineBytes> places, GlobalShadow& shadow);

 private:
  struct Knowledge {
    Times local;  // of this workgroup, by wave and stream
    VectorClock observed, acquired;
    VectorClock released;  // where that needs a write-back
    void join(const Knowledge& other);
  };
  using OwnTimes = std::array<uint32_t, kStreams>;
  struct WaveState {
    Knowledge known;
    Knowledge visible;  // what it knew when it last invalidated its nearest cache
    OwnTimes latest{}, published{};
    OwnTimes written_back{}, released{};
    uint32_t before_cached_store = 0;  // the last scalar write before one that awaits s_dcache_wb
  };

  OwnTimes completed(const Wave& wave) const;
  VectorClock local_clock(const Wave& wave, Times times, const OwnTimes& own) const;
  void release_to_workgroup(const Wave& wave, Knowledge& to);
  VectorClock release_to_device(const Wave& wave);
  void finish_write_back(const Wave& wave);

  const MemoryModel& model_;
  uint32_t workgroup_ = 0;
  std::vector<WaveState> waves_;
  Knowledge arriving_, barrier_, lds_atomics_;
  Flags<Knowledge> flags_;
};

}  // namespace rocke::emu
