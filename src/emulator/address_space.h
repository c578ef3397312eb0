// The host memory that one launch may touch. Nothing is kept for each byte, so size costs nothing.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/device.h"

namespace rocke::emu {

class AddressSpace {
 public:
  void add(MemoryRange range) { ranges_.push_back(std::move(range)); }

  // The range that holds all of an access. If there is none, an out-of-bounds Finding for `lane`.
  const MemoryRange& find(uint64_t address, uint32_t bytes, bool write, int lane) const;
  const MemoryRange* try_find(uint64_t address, uint32_t bytes, bool write) const;

 private:
  std::vector<MemoryRange> ranges_;
};

inline bool holds(const MemoryRange& range, uint64_t address, uint32_t bytes) {
  return bytes <= range.bytes && address - range.address <= range.bytes - bytes;
}

inline uint8_t* host_pointer(uint64_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Checks the lanes of one instruction, which mostly fall in one range.
class CheckedAccess {
 public:
  CheckedAccess(const AddressSpace& space, bool write) : space_(space), write_(write) {}

  uint8_t* operator()(uint64_t address, uint32_t bytes, int lane) {
    if (address - first_ >= size_ || address - first_ + bytes > size_) [[unlikely]] {
      const MemoryRange& range = space_.find(address, bytes, write_, lane);
      first_ = range.address;
      size_ = range.bytes;
    }
    // Lanes are often rows apart, so their cache misses should overlap.
    __builtin_prefetch(host_pointer(address));
    return host_pointer(address);
  }

 private:
  const AddressSpace& space_;
  bool write_;
  uint64_t first_ = 0, size_ = 0;  // of the last lane's range
};

}  // namespace rocke::emu
