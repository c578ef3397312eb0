#include "emulator/address_space.h"

#include "emulator/finding.h"

namespace rocke::emu {
namespace {

uint64_t distance(const MemoryRange& range, uint64_t address) {
  if (address < range.address) return range.address - address;
  return address - range.address < range.bytes ? 0 : address - range.address - range.bytes + 1;
}

}  // namespace

const MemoryRange* AddressSpace::try_find(uint64_t address, uint32_t bytes, bool write) const {
  for (const MemoryRange& range : ranges_)
    if (holds(range, address, bytes) && (range.writable || !write)) return &range;
  return nullptr;
}

const MemoryRange& AddressSpace::find(uint64_t address, uint32_t bytes, bool write,
                                      int lane) const {
  if (const MemoryRange* range = try_find(address, bytes, write)) return *range;

  const MemoryRange* nearest = nullptr;
  for (const MemoryRange& range : ranges_)
    if (!nearest || distance(range, address) < distance(*nearest, address)) nearest = &range;
  std::string what = format("{} {} bytes at {:#x}, ", write ? "writes" : "reads", bytes, address);
  if (nearest && holds(*nearest, address, bytes)) {
    what += format("inside {}, which is read-only", nearest->label);
  } else if (nearest && distance(*nearest, address) <= 1U << 20) {
    what +=
        format("at offset {} of {}, which has {} bytes",
               static_cast<int64_t>(address - nearest->address), nearest->label, nearest->bytes);
  } else {
    what += "far from every array that the kernel was given";
  }
  throw Finding{FaultKind::OutOfBounds, what, lane};
}

}  // namespace rocke::emu
