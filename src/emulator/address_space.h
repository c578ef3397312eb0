// The host memory that one launch may touch. Nothing is kept for each byte, so size costs nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace rocke::emu {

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
  // If a byte of the access is in no array, an out-of-bounds Finding for `lane`.
  Found find(uint64_t address, uint32_t bytes, bool write, int lane) const;
  std::optional<Found> try_find(uint64_t address, uint32_t bytes, bool write) const;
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
  CheckedAccess(const AddressSpace& space, bool write) : space_(space), write_(write) {}

  uint8_t* operator()(uint64_t address, uint32_t bytes, int lane) {
    if (!inside(address, bytes)) [[unlikely]]
      move_to(address, bytes, lane);
    // Lanes are often rows apart, so their cache misses should overlap.
    __builtin_prefetch(host_pointer(address));
    return host_pointer(address);
  }

  // Whether the launch may write the array of some lane so far.
  bool may_change() const { return may_change_; }

 private:
  bool inside(uint64_t address, uint32_t bytes) const {
    return address - run_.address < run_.bytes && address - run_.address + bytes <= run_.bytes;
  }
  void move_to(uint64_t address, uint32_t bytes, int lane);

  const AddressSpace& space_;
  bool write_, may_change_ = false;
  StridedRange::Run run_{};  // of the last lane
  const StridedRange* owner_ = nullptr;
};

}  // namespace rocke::emu
