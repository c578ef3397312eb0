// What all memory instructions share: moving lanes between registers and checked addresses.
#pragma once

#include <array>
#include <optional>

#include "emulator/isa/binder.h"

namespace rocke::emu {

// How a lane's bytes sit in its registers.
struct DataFormat {
  uint32_t bytes = 4;
  bool is_signed = false;
  bool half = false;  // a d16 form, which uses 16 bits of the register
  bool high = false;
  bool keeps_other_half = false;

  int registers() const { return static_cast<int>(bytes + 3) / 4; }
};

// From the end of a mnemonic, in any generation's spelling: "dwordx2", "b64", "short_d16_hi".
std::optional<DataFormat> parse_format(std::string name, const Arch& arch);

// Records the result of a load, and returns its first register.
uint16_t bind_load_result(Binder& b, size_t operand, const DataFormat& format, int addresses = 1);

// The bytes of each lane, in bounds. LDS and scratch have their shadows `shadow` bytes on.
struct Places {
  std::array<uint8_t*, kRow> at;
  uint64_t lanes = 0;
  uint64_t dropped = 0;  // other lanes, which are out of bounds: they read zero and write nothing
  ptrdiff_t shadow = 0;

  void add(int lane, uint8_t* bytes) {
    at[lane] = bytes;
    lanes |= 1ULL << lane;
  }
};

// Up to 16 bytes for each lane.
using LaneBytes = std::array<std::array<uint8_t, 16>, kRow>;

void load(Wave& wave, const Places& from, const DataFormat& format, uint16_t reg);
void load_zeros(Wave& wave, uint64_t lanes, const DataFormat& format, uint16_t reg);
// Undefined bits may go to a place with a shadow. Elsewhere they are a finding.
void store(Wave& wave, const Places& to, const DataFormat& format, uint16_t reg);

// LDS, with its checks for bounds and races. `addresses` has an entry for each lane, and `side`
// says which address of a ds_read2 or ds_write2 they are.
Places read_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes, int side = 0);
Places write_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes,
                 const LaneBytes& data, int side = 0);
Places update_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes, bool returns);
void store_lds(Wave& wave, const Row& addresses, uint64_t lanes, const DataFormat& format,
               uint16_t reg, int side = 0);

// One read-modify-write.
struct Atomic {
  uint64_t (*function)(uint64_t old, uint64_t data, uint64_t second) = nullptr;
  uint32_t bytes = 4;
  bool has_second = false;  // the value to compare with, or the bits to set
  uint16_t data = 0, second = 0;
  std::optional<uint16_t> result;

  int registers() const { return static_cast<int>(bytes / 4); }
  // Reports it if it is not.
  bool is_aligned(const Wave& wave, const uint8_t* place, int lane) const;
  // Updates one place, and gives what was there.
  uint64_t apply(uint8_t* place, uint64_t x, uint64_t y) const;
  void run(Wave& wave, const Places& places) const;
};

// From the end of a mnemonic: "add", "smin_x2", "max_u64", "pk_add_bf16".
std::optional<Atomic> parse_atomic(std::string name);

}  // namespace rocke::emu
