#include "emulator/isa/vector_unit.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>

namespace rocke::emu {
namespace {

using Lanes = std::array<u32, 2 * kRow>;

// MODE has two bits that keep subnormals, in operands and in results, for f32 and for the others.
bool flushes(const VectorRow& row, Type type, u32 mode, bool result) {
  if (!is_float(type) || (row.flags & kIgnoresMode)) return false;
  if (type == Type::F32 && (row.flags & kTranscendental)) return true;
  return (mode >> ((type == Type::F32 ? 4 : 6) + result) & 1) == 0;
}

void flush(u32* words, Type type) {
  if (type == Type::F64) {
    for (int lane = 0; lane < kRow; ++lane) {
      if (words[kRow + lane] & 0x7ff00000) continue;
      words[kRow + lane] &= 0x80000000;
      words[lane] = 0;
    }
    return;
  }
  const u32 exponent = type == Type::F32 ? 0x7f800000 : 0x7c00;
  const u32 sign = type == Type::F32 ? 0x80000000 : 0x8000;
  for (int lane = 0; lane < kRow; ++lane) words[lane] &= words[lane] & exponent ? ~0U : sign;
}

void gather(Wave& wave, const VectorInput& in, u32* words) {
  const bool wide = bits_of(in.type) == 64;
  if (in.kind == Source::Kind::Vector) {
    std::memcpy(words, wave.v(in.reg), sizeof(Row));
    if (wide) std::memcpy(words + kRow, wave.v(in.reg + 1), sizeof(Row));
    return;
  }
  const u64 value = in.scalar(wave) | (in.type == Type::Mode ? wave.mode : 0);
  if (in.type == Type::Bit) {
    for (int lane = 0; lane < wave.lanes; ++lane) words[lane] = value >> lane & 1;
    return;
  }
  std::fill_n(words, kRow, static_cast<u32>(value));
  if (wide) std::fill_n(words + kRow, kRow, static_cast<u32>(value >> 32));
}

// Returns the lanes to write.
u64 shuffle(const Wave& wave, const Dpp& dpp, bool wide, u32* words) {
  Lanes original;
  std::copy_n(words, wide ? 2 * kRow : kRow, original.begin());
  const u64 exec = wave.exec(), readable = dpp.reads_inactive ? wave.all_lanes : exec;
  u64 written = exec & dpp.enabled;
  for (int lane = 0; lane < wave.lanes; ++lane) {
    const u8 from = dpp.from[lane];
    const bool present = from != kNoLane && (readable >> from & 1);
    words[lane] = present ? original[from] : 0;
    if (wide) words[kRow + lane] = present ? original[kRow + from] : 0;
    if (!present && !dpp.zero_if_absent) written &= ~(1ULL << lane);
  }
  return written;
}

void apply_modifiers(const VectorInput& in, u32 mode, u32* words) {
  if (in.bits < 32) {
    const unsigned up = 32 - in.bits - in.shift, down = 32 - in.bits;
    const u32 kept = in.sext ? ~0U : ~0U >> down;
    for (int lane = 0; lane < kRow; ++lane)
      words[lane] = static_cast<u32>(static_cast<i32>(words[lane] << up) >> down) & kept;
  }
  if (in.widens) {
    if ((mode >> 6 & 1) == 0) flush(words, Type::F16);
    for (int lane = 0; lane < kRow; ++lane) words[lane] = as_bits(from_f16(words[lane]));
  }
  if ((in.cleared | in.flipped) == 0) return;
  u32* top = bits_of(in.type) == 64 ? words + kRow : words;
  const u32 cleared = in.cleared, flipped = in.flipped;
  for (int lane = 0; lane < kRow; ++lane) top[lane] = (top[lane] & ~cleared) ^ flipped;
}

// Before gfx12, omod does nothing in IEEE mode, or to a result that may be subnormal.
bool scales(const VectorRow& row, const VectorOutput& out, u32 mode) {
  if (out.multiplier == 1) return false;
  return out.modeless || ((mode & kModeIeee) == 0 && flushes(row, row.result, mode, true));
}

// A scaled result is never subnormal or negative zero.
template <class T>
void scale_and_clamp(const Wave& wave, const VectorRow& row, const VectorOutput& out, u32* words) {
  const bool scaled = scales(row, out, wave.mode);
  const double least = row.result == Type::F16 ? 0x1p-14 : std::numeric_limits<T>::min();
  for (int lane = 0; lane < wave.lanes; ++lane) {
    double value = load_lane<T>(words + lane) * (scaled ? out.multiplier : 1);
    if (scaled && std::fabs(value) < least) value = 0;
    const bool stays_nan = std::isnan(value) && !out.modeless && !(wave.mode & kModeClampNan);
    if (out.clamp && !stays_nan) value = min_number(max_number(value, 0), 1);
    store_lane(words + lane, static_cast<T>(value));
  }
}

void run_row(const VectorRow& row, int lanes, u32* words, SourceLanes sources) {
  row.run(words, sources);
  if (lanes == 32) return;
  for (const u32*& source : sources)
    if (source) source += 32;
  row.run(words + 32, sources);
}

Rounding half_rounding(u32 mode) {
  constexpr std::array kDirected = {Rounding::Up, Rounding::Down, Rounding::TowardZero};
  if (const u32 field = mode >> 2 & 3) return kDirected[field - 1];
  return mode & kModeSaturate ? Rounding::Saturate : Rounding::NearestEven;
}

// MODE's rounding for the row: 0 is to nearest even, then up, down and toward zero.
u32 rounding_field(const VectorRow& row, u32 mode) {
  if ((mode & kModeRounding) == 0 || !is_float(row.result)) return 0;
  if (row.flags & (kIgnoresMode | kTranscendental)) return 0;
  return mode >> (row.result == Type::F32 ? 0 : 2) & 3;
}

void write_row(const Wave& wave, u32* __restrict to, const u32* __restrict from, u64 lanes) {
  if (lanes == wave.all_lanes) {
    std::memcpy(to, from, sizeof(Row) / 2);
    if (wave.lanes == 64) std::memcpy(to + 32, from + 32, sizeof(Row) / 2);
  } else {
    for (const int lane : EachLane{lanes}) to[lane] = from[lane];
  }
}

}  // namespace

void VectorOperation::compute(Wave& wave, VectorResult& result) const {
  alignas(64) std::array<Lanes, kMostSources> copies;
  SourceLanes sources{};
  result.lanes = wave.exec();
  if (row->flags & kKeepsHalfSubnormals) require_usual_mode(wave, kModeHalfSubnormals);
  for (size_t i = 0; i < kMostSources && in[i].type != Type::None; ++i) {
    const VectorInput& input = in[i];
    const bool flushed = !input.widens && flushes(*row, input.type, wave.mode, false);
    const bool shuffled = dpp && i == shuffled_source;
    if (input.kind == Source::Kind::Vector && input.bits == 32 && !flushed && !shuffled &&
        (input.cleared | input.flipped) == 0) {
      sources[i] = wave.v(input.reg);
      continue;
    }
    u32* words = copies[i].data();
    gather(wave, input, words);
    if (shuffled) result.lanes = shuffle(wave, *dpp, bits_of(input.type) == 64, words);
    apply_modifiers(input, wave.mode, words);
    if (flushed) flush(words, input.type);
    sources[i] = words;
  }

  u32* words = result.words.data();
  if (const u32 directed = rounding_field(*row, wave.mode)) {
    std::fesetround(std::array{FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}[directed - 1]);
    run_row(*row, wave.lanes, words, sources);
    std::fesetround(FE_TONEAREST);
  } else {
    run_row(*row, wave.lanes, words, sources);
  }

  if (!is_float(row->result)) return;
  if (out.clamp || out.multiplier != 1)
    (row->result == Type::F32 ? scale_and_clamp<float> : scale_and_clamp<double>)(wave, *row, out,
                                                                                  words);
  if (row->result == Type::F16) {
    const Rounding rounding =
        half_rounding(row->flags & kIgnoresMode ? wave.mode & ~kModeRounding : wave.mode);
    for (int lane = 0; lane < wave.lanes; ++lane)
      words[lane] = encode_float(load_lane<double>(words + lane), kF16, rounding);
  }
  if (flushes(*row, row->result, wave.mode, true)) flush(words, row->result);
}

void VectorOperation::commit(Wave& wave, const VectorResult& result) const {
  const u32* words = result.words.data();
  if (out.reg != 0 && out.bits == 32) {
    write_row(wave, wave.v(out.reg), words, result.lanes);
    if (bits_of(row->result) == 64)
      write_row(wave, wave.v(out.reg + 1), words + kRow, result.lanes);
  } else if (out.reg != 0) {
    const u32 field = static_cast<u32>(low_bits(out.bits)) << out.shift;
    const u32 kept = out.rest == VectorOutput::Rest::Kept ? ~field : 0;
    const u32 filled = out.rest == VectorOutput::Rest::Sign ? ~0U : field;
    u32* reg = wave.v(out.reg);
    for (const int lane : EachLane{result.lanes}) {
      const auto value = static_cast<u32>(sign_extend(words[lane], out.bits));
      reg[lane] = (reg[lane] & kept) | (value << out.shift & filled);
    }
  }

  if (!mask_result && !sets_exec) return;
  u64 mask = 0;
  for (int lane = 0; lane < wave.lanes; ++lane) mask |= u64{words[2 * kRow + lane]} << lane;
  if (mask_result) wave.set_mask(*mask_result, mask & result.lanes);
  if (sets_exec) wave.set_mask(isa::kExec, mask & result.lanes);
}

}  // namespace rocke::emu
