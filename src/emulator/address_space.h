// The host memory that one launch may touch. Nothing is kept for each byte, so size costs nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "emulator/finding.h"
#include "runtime/device.h"

namespace rocke::emu {

struct Wave;

// Which bytes of a range hold its elements. They lie in runs of equal length, with gaps between.
class StridedRange {
 public:
  explicit StridedRange(MemoryRange range);

  struct Run {
    uint64_t address, bytes;
  };
  // The run that holds this byte, if one does.
  std::optional<Run> run_at(uint64_t address) const;
  // "element [2, 5] of out", or "byte 40 of a device allocation", for a byte that it holds.
  std::string describe(uint64_t address) const;

  MemoryRange range;
  bool may_change = false;  // it is writable, or shares its span with a range that is

 private:
  struct Axis {
    size_t number;
    uint64_t size, stride;
    uint64_t inner;  // the bytes that the axes before it span
  };
  std::optional<uint64_t> search(size_t first, size_t end, uint64_t offset,
                                 std::vector<int64_t>* index) const;

  std::vector<Axis> axes_;  // by stride
  size_t dense_axes_ = 0;   // the first ones, which leave no gap
  uint64_t run_bytes_;
};

class AddressSpace {
 public:
  void add(MemoryRange range);

  struct Found {
    StridedRange::Run run;  // holds all of the access
    const StridedRange* owner;
    bool may_change;
  };
  // Nothing if a byte of the access is in no array.
  std::optional<Found> try_find(uint64_t address, uint32_t bytes, bool write) const;
  // The out-of-bounds finding for such an access.
  Finding explain_miss(uint64_t address, uint32_t bytes, bool write, int lane) const;
  // Whether the access meets the span of some array, gaps included.
  bool is_near(uint64_t address, uint32_t bytes) const;
  // Names a byte that the launch may write.
  std::string describe(uint64_t address) const;

 private:
  std::optional<Found> find_in_one(uint64_t address, uint32_t bytes, bool write) const;

  std::vector<StridedRange> ranges_;
};

inline bool spans_meet(const MemoryRange& a, const MemoryRange& b) {
  return a.address < b.address + b.bytes && b.address < a.address + a.bytes;
}

inline uint8_t* host_pointer(uint64_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Checks the lanes of one instruction, which mostly fall in one run.
class CheckedAccess {
 public:
  CheckedAccess(const Wave& wave, bool write);

  // Null, after a report, if a byte of the access is in no array.
  uint8_t* operator()(uint64_t address, uint32_t bytes, int lane) {
    if (!inside(address, bytes) && !move_to(address, bytes, lane)) [[unlikely]]
      return nullptr;
    // Lanes are often rows apart, so their cache misses should overlap.
    __builtin_prefetch(host_pointer(address));
    return host_pointer(address);
  }

  // For an access that gave null: a bit for each of its bytes that is in an array.
  uint16_t bytes_inside(uint64_t address, uint32_t bytes);

  // Whether the launch may write the array of some lane so far.
  bool may_change() const { return may_change_; }

 private:
  bool inside(uint64_t address, uint32_t bytes) const {
    return address - run_.address < run_.bytes && address - run_.address + bytes <= run_.bytes;
  }
  bool move_to(uint64_t address, uint32_t bytes, int lane);

  const Wave& wave_;
  const AddressSpace& space_;
  bool write_, may_change_ = false;
  StridedRange::Run run_{};  // of the last lane
  const StridedRange* owner_ = nullptr;
};

}  // namespace rocke::emu
