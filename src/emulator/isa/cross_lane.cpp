// Instructions that move values between lanes.
#include <algorithm>

#include "emulator/isa/vector_unit.h"

namespace rocke::emu {
namespace {

// The lane that `lane` reads under a DPP control, or a number outside 0 to 63. A row is 16 lanes.
std::optional<int> dpp_source(const isa::Modifier& control, int lane) {
  const std::string& name = control.name;
  const auto pick = [&](size_t i) {
    return i < control.values.size() ? static_cast<int>(control.values[i]) : 0;
  };
  const int n = pick(0), row = lane & ~15, column = lane & 15;
  if (name == "quad_perm") return (lane & ~3) + pick(lane & 3);
  if (name == "dpp8") return (lane & ~7) + pick(lane & 7);
  if (name == "row_shl") return column + n < 16 ? lane + n : -1;
  if (name == "row_shr") return column >= n ? lane - n : -1;
  if (name == "row_ror") return row + ((column - n) & 15);
  if (name == "row_mirror") return lane ^ 15;
  if (name == "row_half_mirror") return lane ^ 7;
  if (name == "row_xmask") return lane ^ n;
  if (name == "row_share" || name == "row_newbcast") return row + n;
  if (name == "row_bcast") return n == 15 ? row - 1 : lane >= 32 ? 31 : -1;
  if (name == "wave_shl") return lane + 1;
  if (name == "wave_shr") return lane - 1;
  if (name == "wave_rol") return (lane + 1) & 63;
  if (name == "wave_ror") return (lane - 1) & 63;
  return std::nullopt;
}

void describe(Binder& b, Reach reach, bool merges = false) {
  b.op.kind = InstructionClass::Vector;
  b.op.pure = true;
  b.op.reach = reach;
  b.op.merges = merges;
}

// Each active lane takes `data` from lane `from(wave, lane)`. If that lane is inactive it gets
// zero, or with `skips` keeps what it had.
struct Gather {
  u16 result, data;
  bool reads_inactive = false, skips = false;

  template <class From>
  void operator()(Wave& wave, From from) const {
    Row values;
    const u64 exec = wave.exec(), readable = reads_inactive ? wave.all_lanes : exec;
    for (const int lane : EachLane{exec}) {
      const auto source = static_cast<int>(from(lane) & (wave.lanes - 1));
      values[lane] = readable >> source & 1 ? wave.v(data)[source]
                     : skips                ? wave.v(result)[lane]
                                            : 0;
    }
    for (const int lane : EachLane{exec}) wave.v(result)[lane] = values[lane];
  }
};

void bind_read_lane(Binder& b) {
  const bool first = b.name == "v_readfirstlane_b32";
  describe(b, Reach::WholeWave);
  b.op.lane_access = true;
  const Source select = first ? Source{} : b.scalar_source(2, Type::B32, Role::LaneSelect);
  b.op.run = [=, result = b.scalar_result(0), value = b.source(1)](Wave& wave) {
    const u64 lane = first ? std::countr_zero(wave.exec()) : select.scalar(wave);
    wave.s[result] = value.at(wave, static_cast<int>(lane & (wave.lanes - 1)));
  };
}

void bind_write_lane(Binder& b) {
  describe(b, Reach::WholeWave, true);
  b.op.lane_access = true;
  b.op.run = [result = b.vector_result(0), value = b.scalar_source(1),
              select = b.scalar_source(2, Type::B32, Role::LaneSelect)](Wave& wave) {
    wave.v(result)[select.scalar(wave) & (wave.lanes - 1)] = static_cast<u32>(value.scalar(wave));
  };
}

void bind_count_below(Binder& b) {
  describe(b, Reach::OwnLane);
  const int first = b.name == "v_mbcnt_hi_u32_b32" ? 32 : 0;
  b.op.run = [first, result = b.vector_result(0), mask = b.source(1),
              addend = b.source(2)](Wave& wave) {
    for (const int lane : EachLane{wave.exec()}) {
      const u64 below = low_bits(lane) >> first & mask.at(wave, lane);
      wave.v(result)[lane] = std::popcount(below) + addend.at(wave, lane);
    }
  };
}

// RDNA's v_permlane16 reads within a row of 16 lanes, and v_permlanex16 from the other row.
void bind_permlane(Binder& b) {
  describe(b, Reach::AnyLane, true);
  const int other_row = b.name.starts_with("v_permlanex") ? 16 : 0;
  const bool varies = b.name.ends_with("_var_b32");
  const Gather gather{b.vector_result(0), b.vector_source(1), b.value("op_sel", 0, 0) != 0,
                      b.value("op_sel", 0, 1) == 0};
  b.op.run = [=, low = b.source(2), high = varies ? Source{} : b.source(3)](Wave& wave) {
    gather(wave, [&](int lane) {
      const u32 pick =
          varies ? low.at(wave, lane) : (lane & 8 ? high : low).at(wave, lane) >> 4 * (lane & 7);
      return ((lane & ~15) ^ other_row) + (pick & 15);
    });
  };
}

void bind_permlane64(Binder& b) {
  describe(b, Reach::AnyLane, true);
  b.op.run = [gather = Gather{b.vector_result(0), b.vector_source(1), true}](Wave& wave) {
    if (wave.lanes == 64) gather(wave, [](int lane) { return lane ^ 32; });
  };
}

// gfx950 trades the odd groups of 16 or 32 lanes of one register for the even groups of another.
void bind_lane_swap(Binder& b) {
  describe(b, Reach::AnyLane, true);
  b.op.lane_swap = true;
  const int group = b.name == "v_permlane16_swap_b32" ? 16 : 32;
  b.vector_source(0);
  b.vector_source(1);
  const bool fetches = b.has("fi"), bounded = b.has("bound_ctrl");
  b.op.run = [=, first = b.vector_result(0), second = b.vector_result(1)](Wave& wave) {
    const u64 exec = wave.exec();
    if ((fetches || bounded) && exec != wave.all_lanes)
      unsupported("with fi or bound_ctrl, the emulator swaps lanes only when all are active");
    for (int lane = 0; lane < wave.lanes; ++lane) {
      if (lane & group) continue;
      const u32 odd = wave.v(first)[lane + group], even = wave.v(second)[lane];
      if (exec >> (lane + group) & 1) wave.v(first)[lane + group] = even;
      if (exec >> lane & 1) wave.v(second)[lane] = odd;
    }
  };
}

void bind_swap(Binder& b) {
  describe(b, Reach::OwnLane);
  const u32 field = b.name == "v_swap_b16" ? 0xffff : ~0U;
  const auto shift = [&](size_t i) { return b.is_high(i) ? 16 : 0; };
  b.vector_source(0);
  b.vector_source(1);
  b.op.run = [field, first = b.vector_result(0), second = b.vector_result(1), i = shift(0),
              j = shift(1)](Wave& wave) {
    for (const int lane : EachLane{wave.exec()}) {
      const u32 difference = (wave.v(first)[lane] >> i ^ wave.v(second)[lane] >> j) & field;
      wave.v(first)[lane] ^= difference << i;
      wave.v(second)[lane] ^= difference << j;
    }
  };
}

// These go through the LDS crossbar and its counter, but touch no LDS.
u32 describe_crossbar(Binder& b) {
  describe(b, Reach::AnyLane);
  b.op.kind = InstructionClass::Lds;
  b.op.queue = Queue::Lds;
  b.op.bytes = 4;
  b.has("offset");  // the text spells a swizzle's pattern in words
  return b.instruction.words[0] & 0xffff;
}

void bind_backward_permute(Binder& b) {
  const u32 offset = describe_crossbar(b);
  const Gather gather{b.vector_result(0), b.vector_source(2), b.name == "ds_bpermute_fi_b32"};
  const int fixed = b.arch.has(Trait::Wave32) ? 32 : 0;
  b.op.run = [=, address = b.vector_source(1)](Wave& wave) {
    gather(wave, [&](int lane) {
      return ((wave.v(address)[lane] + offset) / 4 & ~fixed) | (lane & fixed);
    });
  };
}

void bind_forward_permute(Binder& b) {
  const u32 offset = describe_crossbar(b);
  const int fixed = b.arch.has(Trait::Wave32) ? 32 : 0;
  b.op.run = [=, result = b.vector_result(0), address = b.vector_source(1),
              data = b.vector_source(2)](Wave& wave) {
    Row values{};
    for (const int lane : EachLane{wave.exec()})
      values[((wave.v(address)[lane] + offset) / 4 % 64 & ~fixed) | (lane & fixed)] =
          wave.v(data)[lane];
    for (const int lane : EachLane{wave.exec()}) wave.v(result)[lane] = values[lane];
  };
}

u32 swizzle_source(u32 pattern, u32 lane) {
  const u32 mask = pattern & 31, second = pattern >> 5 & 31, half = lane & 32;
  if (pattern >= 0xe000)  // the FFT's bit reversal
    return half | (lane & mask) | reverse_bits(lane & 31) >> 27 >> std::popcount(mask);
  if (pattern >= 0xc000)  // a rotation
    return half | (lane & mask) | ((pattern & 0x400 ? lane - second : lane + second) & ~mask & 31);
  if (pattern >= 0x8000) return (lane & ~3U) + (pattern >> 2 * (lane & 3) & 3);
  return half | (((lane & mask) | second) ^ (pattern >> 10 & 31));
}

void bind_swizzle(Binder& b) {
  const u32 pattern = describe_crossbar(b);
  b.op.run = [pattern, gather = Gather{b.vector_result(0), b.vector_source(1)}](Wave& wave) {
    gather(wave, [&](int lane) { return swizzle_source(pattern, lane); });
  };
}

}  // namespace

std::optional<Dpp> parse_dpp(Binder& b) {
  const isa::Instruction& instruction = b.instruction;
  if (!instruction.mnemonic.ends_with("_dpp")) return std::nullopt;
  const auto control = std::ranges::find_if(
      instruction.modifiers,
      [](const isa::Modifier& modifier) { return dpp_source(modifier, 0).has_value(); });
  if (control == instruction.modifiers.end())
    unsupported("the emulator does not have this DPP control");
  b.find(control->name);
  Dpp dpp{.enabled = 0,
          .zero_if_absent = b.has("bound_ctrl") || control->name == "dpp8",
          .reads_inactive = b.value("fi") != 0};
  const i64 rows = b.value("row_mask", 15), banks = b.value("bank_mask", 15);
  for (int lane = 0; lane < kRow; ++lane) {
    const int source = dpp_source(*control, lane).value_or(-1);
    dpp.from[lane] = source >= 0 && source < kRow ? static_cast<u8>(source) : kNoLane;
    dpp.enabled |= static_cast<u64>(rows >> lane / 16 & banks >> lane / 4 % 4 & 1) << lane;
  }
  return dpp;
}

bool bind_cross_lane(Binder& b) {
  static const Table<void (*)(Binder&)> kTable = {
      {"v_readlane_b32 v_readfirstlane_b32", bind_read_lane},
      {"v_writelane_b32", bind_write_lane},
      {"v_mbcnt_lo_u32_b32 v_mbcnt_hi_u32_b32", bind_count_below},
      {"v_permlane16_b32 v_permlanex16_b32 v_permlane16_var_b32 v_permlanex16_var_b32",
       bind_permlane},
      {"v_permlane64_b32", bind_permlane64},
      {"v_permlane16_swap_b32 v_permlane32_swap_b32", bind_lane_swap},
      {"v_swap_b32 v_swap_b16", bind_swap},
      {"ds_bpermute_b32 ds_bpermute_fi_b32", bind_backward_permute},
      {"ds_permute_b32", bind_forward_permute},
      {"ds_swizzle_b32", bind_swizzle},
  };
  const auto* bind = kTable.find(b.name);
  if (!bind || b.instruction.mnemonic.ends_with("_dpp")) return false;
  (*bind)(b);
  return true;
}

}  // namespace rocke::emu
