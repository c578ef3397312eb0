// Finds accesses to global memory that nothing orders, whichever way the waves and workgroups
// happened to run. Each access is compared with the shadow's records of its bytes, and then joins
// them.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/program.h"
#include "emulator/sanitizer/global_shadow.h"
#include "emulator/sanitizer/happens_before.h"
#include "emulator/wave.h"

namespace rocke::emu {

// The bytes of one instruction, gathered by line.
class GlobalAccess {
 public:
  // For a store, `data` is its first register, and its bytes start `shift` bits into that.
  explicit GlobalAccess(const uint32_t* data = nullptr, unsigned shift = 0)
      : data_(data), shift_(shift) {}

  // `bytes` is from 1 to 64.
  void add(int lane, uint64_t address, uint32_t bytes) {
    addresses_[lane] = address;
    sizes_[lane] = static_cast<uint8_t>(bytes);
    const uint64_t line = address / LineBytes::kSize, offset = address % LineBytes::kSize;
    add_to_line(lane, {line, low_bits(bytes) << offset});
    if (offset + bytes > LineBytes::kSize) [[unlikely]]
      add_to_line(lane, {line + 1, low_bits(bytes) >> (LineBytes::kSize - offset)});
  }

  std::span<const LineBytes> places() const { return {places_.data(), count_}; }
  // The bytes of a place to which a store gives a new value.
  uint64_t changed_bytes(size_t place) const;
  // The first lane at this address of a place.
  int lane_at(size_t place, uint64_t address) const;

 private:
  void add_to_line(int lane, LineBytes part) {
    uint8_t& slot = slots_[part.line * 0x9e3779b97f4a7c15 >> 57];
    if (slot == 0 || places_[slot - 1].line != part.line) {
      places_[count_] = {part.line, 0};
      lanes_[count_] = 0;
      slot = static_cast<uint8_t>(++count_);
    }
    places_[slot - 1].bytes |= part.bytes;
    lanes_[slot - 1] |= uint64_t{1} << lane;
  }

  const uint32_t* data_;
  unsigned shift_;
  std::array<uint64_t, kRow> addresses_;
  std::array<uint8_t, kRow> sizes_;
  size_t count_ = 0;
  std::array<LineBytes, 2 * kRow> places_;
  std::array<uint64_t, 2 * kRow> lanes_;
  std::array<uint8_t, 128> slots_{};  // places from 1, by a hash of the line; a clash makes two
};

// One workgroup's part.
class GlobalRaceDetector {
 public:
  GlobalRaceDetector(const Program& program, GlobalShadow& shadow)
      : order(program.model), shadow_(shadow) {}

  void start(uint64_t workgroup, size_t waves);
  void end() { shadow_.set_running(order.workgroup(), false); }

  // Call before memory is read or changed, and keep the lock until it has been.
  [[nodiscard]] GlobalShadow::Lock check(const Wave& wave, const GlobalAccess& access);

  HappensBefore order;

 private:
  GlobalShadow& shadow_;
};

}  // namespace rocke::emu
