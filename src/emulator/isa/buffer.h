// A buffer descriptor: four scalar registers with a base address, a size and flags.
#pragma once

#include <cstdint>

#include "emulator/arch.h"
#include "emulator/wave.h"

namespace rocke::emu {

struct BufferDescriptor {
  // Where the descriptor does not choose the bounds check, it follows from the access. One with no
  // index is checked in bytes whatever the stride (CDNA 3 ISA, 9.1.5.1).
  enum class Check : uint8_t { IndexAndOffset, Index, None, Bytes, Never };

  BufferDescriptor(const Wave& wave, int reg, const Arch& arch, bool indexed = false)
      : base(wave.pair(reg) & low_bits(48)),
        stride(wave.s[reg + 1] >> 16 & 0x3fff),
        records(wave.s[reg + 2]),
        swizzled(wave.s[reg + 1] >> (arch.has(Trait::BoundsModes) ? 30 : 31) != 0),
        adds_lane(wave.s[reg + 3] >> 23 & 1) {
    const uint32_t flags = wave.s[reg + 3];
    has_format = (arch.has(Trait::BoundsModes) ? flags >> 12 & 63 : flags >> 15 & 15) != 0;
    check = arch.has(Trait::BoundsModes) ? static_cast<Check>(flags >> 28 & 3)
            : stride != 0 && indexed     ? Check::Index
                                         : Check::Bytes;
    if (adds_lane && !arch.has(Trait::BoundsModes)) {
      // On CDNA nothing is then checked, and the data format holds the stride's upper bits.
      check = Check::Never;
      lane_stride |= (flags >> 15 & 15) << 14;
    }
  }

  // What it asks of a vector access that the emulator lacks, or null. Only formatted accesses read
  // dst_sel and the kind of format, and only swizzled ones the index stride.
  static const char* missing_feature(const Wave& wave, int reg, const Arch& arch) {
    const uint32_t flags = wave.s[reg + 3];
    if (flags >> 30 != 0) return "its descriptor's type is not that of a buffer";
    if (arch.has(Trait::BoundsModes))
      return (flags >> 18 & 7) != 0 ? "its descriptor sets a reserved bit, 114 to 116" : nullptr;
    return (flags >> 19 & 1) != 0 ? "the emulator has no partly resident buffers" : nullptr;
  }

  // How many of an access's first bytes are in range. Each dword is in or out as a whole.
  uint32_t bytes_in_range(uint32_t index, uint64_t offset, uint32_t bytes) const {
    if (check == Check::Never) return bytes;
    // A descriptor with no data format stands for a buffer that is not bound.
    if (!has_format || records == 0) return 0;
    if (check == Check::None) return bytes;
    if (check != Check::Bytes && index >= records) return 0;
    if (check == Check::Index) return bytes;
    const uint64_t limit = check == Check::Bytes ? records : stride;
    if (offset + bytes <= limit) return bytes;
    return offset < limit ? static_cast<uint32_t>(limit - offset) & ~3U : 0;
  }

  uint64_t base;
  uint32_t stride, records;
  uint32_t lane_stride = stride;  // as vector accesses have it
  bool swizzled, adds_lane, has_format;
  Check check;
};

}  // namespace rocke::emu
