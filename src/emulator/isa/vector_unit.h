// One operation of the vector ALU with its operands, and how to carry it out. A packed or a
// dual-issue instruction is two of these.
#pragma once

#include <array>
#include <optional>

#include "emulator/isa/vector_rows.h"

namespace rocke::emu {

// For each lane, the lane that it reads, or kNoLane.
using LaneMap = std::array<u8, kRow>;
constexpr u8 kNoLane = 0xff;

// Data-parallel primitives: the first source comes from another lane.
struct Dpp {
  LaneMap from{};
  u64 enabled = ~0ULL;          // by row_mask and bank_mask
  bool zero_if_absent = false;  // otherwise a lane with no source is not written
  bool reads_inactive = false;
};

// Nothing if the instruction has no DPP modifier.
std::optional<Dpp> parse_dpp(Binder& b);

struct VectorInput : Source {
  Type type = Type::None;
  u8 shift = 0, bits = 32;  // the field of the register that holds it
  bool sext = false;
  bool widens = false;           // from f16 to f32
  u32 cleared = 0, flipped = 0;  // the sign bits that abs and neg act on
};

struct VectorOutput {
  enum class Rest : u8 { Kept, Zero, Sign };  // what becomes of the register's other bits
  u16 reg = 0;                                // 0 for a comparison
  u8 shift = 0, bits = 32;
  Rest rest = Rest::Zero;
  bool clamp = false;
  double multiplier = 1;
  bool modeless = false;  // gfx12 has no bits in MODE that change what those two do
};

// The low words, the high words and the carries of all lanes.
struct VectorResult {
  alignas(64) std::array<u32, 3 * kRow> words;
  u64 lanes;  // to write
};

struct VectorOperation {
  void compute(Wave& wave, VectorResult& result) const;
  void commit(Wave& wave, const VectorResult& result) const;

  const VectorRow* row = nullptr;
  std::array<VectorInput, kMostSources> in;
  VectorOutput out;
  std::optional<u16> mask_result;  // of a comparison or a carry
  bool sets_exec = false;
  std::optional<Dpp> dpp;
  u8 shuffled_source = 0;  // the one that DPP acts on
};

}  // namespace rocke::emu
