// The state of one wave.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "emulator/numbers.h"
#include "emulator/op.h"
#include "emulator/sanitizer/hazards.h"
#include "emulator/sanitizer/waits.h"

namespace rocke::emu {

class Workgroup;

// A vector register takes this many words whatever the wave size, so lane l of the next register
// is always kRow words further on.
constexpr ptrdiff_t kRow = 64;
struct alignas(64) Row : std::array<uint32_t, kRow> {};

// Where writes to `null` go.
constexpr uint16_t kDiscard = 130;

// Fields of the MODE register.
constexpr uint32_t kModeRounding = 0xf, kModeSubnormals = 0xf0, kModeHalfSubnormals = 0xc0;
constexpr uint32_t kModeClampNan = 1U << 8, kModeIeee = 1U << 9, kModeSaturate = 1U << 23;
constexpr uint32_t kModeIndexing = 1U << 27, kModeSkip = 1U << 28;

// Flat addresses with these upper halves mean LDS and scratch. No host pointer has them.
constexpr uint64_t kLdsAperture = 0x1000'0000'0000'0000, kScratchAperture = 0x2000'0000'0000'0000;

// What undefined registers, LDS and scratch hold: NaN as f16, bf16, f32 and f64.
constexpr uint32_t kPoison = 0x7fff7fff;

// `for (int lane : EachLane{mask})` visits the set bits.
struct EachLane {
  uint64_t mask;

  EachLane begin() const { return *this; }
  static EachLane end() { return {0}; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const EachLane&) const = default;
};

// Bytes with a shadow of the same size behind them, in which a set bit is an undefined bit.
class ShadowedMemory {
 public:
  void reset(size_t bytes, bool undefined);
  uint8_t* data() { return reinterpret_cast<uint8_t*>(words_.data()); }
  size_t size() const { return bytes_; }
  // A load that the compiler widened stays within its aligned 16 bytes.
  static size_t padded(size_t bytes) { return (bytes + 15) & ~size_t{15}; }
  ptrdiff_t shadow_offset() const { return static_cast<ptrdiff_t>(words_.size() * 2); }

 private:
  std::vector<uint32_t> words_;
  size_t bytes_ = 0;
};

struct Wave {
  enum class State : uint8_t { Running, Yielded, AtBarrier, Ended, Faulted };

  uint32_t* v(int reg) { return vector[reg - kFirstVector].data(); }
  uint32_t* undefined_bits(int reg) { return vector_shadow[reg - kFirstVector].data(); }
  uint64_t pair(int reg) const { return s[reg] | uint64_t{s[reg + 1]} << 32; }
  void set_pair(int reg, uint64_t value) {
    s[reg] = static_cast<uint32_t>(value);
    s[reg + 1] = static_cast<uint32_t>(value >> 32);
  }
  // A lane mask takes one scalar register in a wave of 32 and two in a wave of 64.
  uint64_t mask(int reg) const { return pair(reg) & all_lanes; }
  void set_mask(int reg, uint64_t value) {
    s[reg] = static_cast<uint32_t>(value);
    if (lanes == 64) s[reg + 1] = static_cast<uint32_t>(value >> 32);
  }
  uint64_t exec() const { return mask(isa::kExec); }

  // Marks some lanes of a vector register as defined.
  void define(int reg, uint64_t which);
  // Brings `undefined` up to date after a change to undefined_bits.
  void summarize_undefined(int reg);
  // Notes a load from global memory, and yields if the wave seems to be waiting on that address.
  void note_load(uint64_t address);

  std::array<uint32_t, kFirstVector> s{};
  std::vector<Row> vector, vector_shadow;
  // For a scalar register its undefined bits; for a vector register the lanes that have any.
  std::array<uint64_t, kRegisterCount> undefined{};
  ShadowedMemory scratch;  // lane after lane
  uint32_t mode = 0;

  Workgroup* group = nullptr;
  int index = 0, lanes = 0;
  uint64_t all_lanes = 0;
  State state = State::Running;
  const Op* op = nullptr;  // the one being executed
  uint32_t next = 0;
  uint32_t barriers_signalled = 0, barriers_passed = 0;
  std::array<uint64_t, 4> recent_loads{};
  uint32_t distinct_loads = 0, repeated_loads = 0;
  const Op* cached_store = nullptr;  // a scalar store that awaits s_dcache_wb

  WaitCounters counters;
  HazardTracker hazards;
};

}  // namespace rocke::emu
