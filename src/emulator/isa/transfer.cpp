#include "emulator/isa/transfer.h"

#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "emulator/sanitizer/undefined.h"
#include "emulator/workgroup.h"
#include "support/failed_assertion.h"

namespace rocke::emu {
namespace {

uint32_t word_at(const uint8_t* bytes) {
  uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// Writes word j of from[i] as word i of to[j]: four lanes' bytes to four registers, or back.
inline void transpose_words(const std::array<const void*, 4>& from,
                            const std::array<void*, 4>& to) {
#if defined(__x86_64__)
  const auto get = [&](int i) { return _mm_loadu_si128(static_cast<const __m128i*>(from[i])); };
  const auto put = [&](int i, __m128i words) {
    _mm_storeu_si128(static_cast<__m128i*>(to[i]), words);
  };
  const __m128i a = get(0), b = get(1), c = get(2), d = get(3);
  const __m128i ab_low = _mm_unpacklo_epi32(a, b), ab_high = _mm_unpackhi_epi32(a, b);
  const __m128i cd_low = _mm_unpacklo_epi32(c, d), cd_high = _mm_unpackhi_epi32(c, d);
  put(0, _mm_unpacklo_epi64(ab_low, cd_low));
  put(1, _mm_unpackhi_epi64(ab_low, cd_low));
  put(2, _mm_unpacklo_epi64(ab_high, cd_high));
  put(3, _mm_unpackhi_epi64(ab_high, cd_high));
#else
  for (size_t i = 0; i < 4; ++i)
    for (size_t j = 0; j < 4; ++j)
      std::memcpy(static_cast<char*>(to[j]) + 4 * i, static_cast<const char*>(from[i]) + 4 * j, 4);
#endif
}

// How many of the first lanes can move four at a time.
int leading_quads(uint64_t lanes, int words) {
  return words == 4 ? std::countr_one(lanes) & ~3 : 0;
}

template <int kWords>
void unpack_words(const Places& from, ptrdiff_t offset, uint32_t* reg) {
  const int quick = leading_quads(from.lanes, kWords);
  for (int lane = 0; lane < quick; lane += 4) {
    const auto* at = &from.at[lane];
    transpose_words({at[0] + offset, at[1] + offset, at[2] + offset, at[3] + offset},
                    {reg + lane, reg + kRow + lane, reg + 2 * kRow + lane, reg + 3 * kRow + lane});
  }
  for (const int lane : EachLane{from.lanes & ~low_bits(quick)}) {
    const uint8_t* bytes = from.at[lane] + offset;
    for (ptrdiff_t i = 0; i < kWords; ++i) reg[i * kRow + lane] = word_at(bytes + 4 * i);
  }
}

// Memory to registers. Shadows go the same way as values, sign extension included.
void unpack(const Places& from, ptrdiff_t offset, const DataFormat& format, uint32_t* reg) {
  if (format.bytes == 4) return unpack_words<1>(from, offset, reg);
  if (format.bytes == 8) return unpack_words<2>(from, offset, reg);
  if (format.bytes == 12) return unpack_words<3>(from, offset, reg);
  if (format.bytes == 16) return unpack_words<4>(from, offset, reg);
  const unsigned shift = format.high ? 16 : 0;
  const uint32_t field = format.half ? 0xffffU << shift : ~0U;
  const uint32_t kept = format.keeps_other_half ? ~field : 0;
  for (const int lane : EachLane{from.lanes}) {
    const uint8_t* bytes = from.at[lane] + offset;
    uint32_t value = format.bytes == 1 ? bytes[0] : bytes[0] | bytes[1] << 8;
    if (format.is_signed) value = sign_extend(value, 8 * format.bytes);
    reg[lane] = (reg[lane] & kept) | (value << shift & field);
  }
}

template <int kWords>
void pack_words(const Places& to, ptrdiff_t offset, const uint32_t* reg) {
  const int quick = leading_quads(to.lanes, kWords);
  for (int lane = 0; lane < quick; lane += 4) {
    const auto* at = &to.at[lane];
    transpose_words({reg + lane, reg + kRow + lane, reg + 2 * kRow + lane, reg + 3 * kRow + lane},
                    {at[0] + offset, at[1] + offset, at[2] + offset, at[3] + offset});
  }
  for (const int lane : EachLane{to.lanes & ~low_bits(quick)}) {
    uint8_t* bytes = to.at[lane] + offset;
    for (ptrdiff_t i = 0; i < kWords; ++i) std::memcpy(bytes + 4 * i, &reg[i * kRow + lane], 4);
  }
}

void pack(const Places& to, ptrdiff_t offset, const DataFormat& format, const uint32_t* reg) {
  if (format.bytes == 4) return pack_words<1>(to, offset, reg);
  if (format.bytes == 8) return pack_words<2>(to, offset, reg);
  if (format.bytes == 12) return pack_words<3>(to, offset, reg);
  if (format.bytes == 16) return pack_words<4>(to, offset, reg);
  for (const int lane : EachLane{to.lanes}) {
    const auto value = static_cast<uint16_t>(reg[lane] >> (format.high ? 16 : 0));
    if (format.bytes == 1) {
      to.at[lane][offset] = static_cast<uint8_t>(value);
    } else {
      std::memcpy(to.at[lane] + offset, &value, 2);
    }
  }
}

template <class Word, int kWords>
bool any_bit_set(const Places& places) {
  Word found = 0;
  for (const int lane : EachLane{places.lanes}) {
    std::array<Word, kWords> words;
    std::memcpy(&words, places.at[lane] + places.shadow, sizeof words);
    for (const Word word : words) found |= word;
  }
  return found != 0;
}

bool any_undefined(const Places& from, const DataFormat& format) {
  if (from.shadow == 0) return false;
  switch (format.bytes) {
    case 1: return any_bit_set<uint8_t, 1>(from);
    case 2: return any_bit_set<uint16_t, 1>(from);
    case 4: return any_bit_set<uint32_t, 1>(from);
    case 8: return any_bit_set<uint64_t, 1>(from);
    case 12: return any_bit_set<uint32_t, 3>(from);
    default: return any_bit_set<uint64_t, 2>(from);
  }
}

// The first offset at which an access of `bytes` leaves the `size` bytes from `start`.
uint32_t lds_limit(const Op& op, uint32_t start, size_t size, uint32_t bytes) {
  if (op.widened) size = ShadowedMemory::padded(start + size) - start;
  return static_cast<uint32_t>(size >= bytes ? size - bytes + 1 : 0);
}

// Dynamic LDS has no pointer of its own, so a kernel reaches it by running past an array.
bool in_dynamic_lds(const Dispatch& dispatch, uint32_t address, uint32_t bytes) {
  const uint64_t end = uint64_t{address} + bytes;
  return end > dispatch.program.descriptor.lds_bytes && end <= dispatch.lds_bytes;
}

// For an access outside `array`, or outside LDS if that is null.
std::string explain_lds_miss(const Dispatch& dispatch, const LdsArray* array, uint32_t address,
                             uint32_t bytes) {
  if (!array)
    return format("accesses {} bytes at LDS address {}, and the workgroup has {} bytes", bytes,
                  address, dispatch.lds_bytes);
  const auto offset = static_cast<int32_t>(address - array->start);
  const std::string named = format("the LDS buffer {}{}({} bytes at address {})", array->name,
                                   array->name.empty() ? "" : " ", array->bytes, array->start);
  return offset == kOffsetOfBadIndex
             ? format("has an index outside the shape of {}", named)
             : format("accesses {} bytes at offset {} of {}", bytes, offset, named);
}

Places locate_in_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes, int side) {
  ShadowedMemory& lds = wave.group->lds;
  Places places;
  places.lanes = lanes;
  places.shadow = wave.group->sanitize ? lds.shadow_offset() : 0;
  uint8_t* base = lds.data();
  const LdsArray* array = wave.op->arrays[side];
  const uint32_t start = array ? array->start : 0;
  const uint32_t limit = lds_limit(*wave.op, start, array ? array->bytes : lds.size(), bytes);
  // Most lanes are active, so one pass over all of them is quicker than a walk over the mask.
  uint32_t outside = 0;
  for (int lane = 0; lane < kRow; ++lane) {
    const uint32_t inside = addresses[lane] - start < limit;
    outside |= inside ^ 1;
    places.at[lane] = base + (addresses[lane] & (0 - inside));
  }
  for (const int lane : EachLane{outside != 0 ? lanes : 0}) {
    if (addresses[lane] - start < limit) continue;
    const Dispatch& dispatch = wave.group->dispatch;
    if (in_dynamic_lds(dispatch, addresses[lane], bytes)) {
      places.at[lane] = base + addresses[lane];
      continue;
    }
    const FaultKind kind = addresses[lane] == kAddressOfFailedAssertion ? FaultKind::Assertion
                                                                        : FaultKind::OutOfBounds;
    wave.group->report(wave, kind, [&] {
      if (kind == FaultKind::OutOfBounds)
        return Finding{kind, explain_lds_miss(dispatch, array, addresses[lane], bytes), lane};
      return Finding{kind, array ? format("failed with {}", array->name) : "failed", lane};
    });
    places.dropped |= 1ULL << lane;
  }
  places.lanes &= ~places.dropped;
  return places;
}

}  // namespace

std::optional<DataFormat> parse_format(std::string name, const Arch& arch) {
  static const Table<DataFormat> kFormats = {
      {"ubyte byte u8 b8", {1}}, {"sbyte i8", {1, true}}, {"ushort short u16 b16", {2}},
      {"sshort i16", {2, true}}, {"dword b32", {4}},      {"dwordx2 b64", {8}},
      {"dwordx3 b96", {12}},     {"dwordx4 b128", {16}},  {"dwordx8 b256", {32}},
      {"dwordx16 b512", {64}},
  };
  const bool high = strip_prefix(name, "d16_hi_") || strip_suffix(name, "_d16_hi");
  const bool half = high || strip_prefix(name, "d16_") || strip_suffix(name, "_d16");
  const DataFormat* found = kFormats.find(name);
  if (!found) return std::nullopt;
  // CDNA's registers have ECC, so a load writes all 32 bits.
  return DataFormat{found->bytes, found->is_signed, half, high,
                    half && arch.has(Trait::KeepsOtherHalf)};
}

uint16_t bind_load_result(Binder& b, size_t operand, const DataFormat& format, int addresses) {
  const uint16_t reg = b.vector_result(operand, format.registers() * addresses);
  if (format.keeps_other_half) b.op.writes.back().halves = format.high ? 2 : 1;
  return reg;
}

void load(Wave& wave, const Places& from, const DataFormat& format, uint16_t reg) {
  if (from.dropped != 0) load_zeros(wave, from.dropped, format, reg);
  unpack(from, 0, format, wave.v(reg));
  if (any_undefined(from, format)) {
    unpack(from, from.shadow, format, wave.undefined_bits(reg));
    for (int i = 0; i < format.registers(); ++i) wave.summarize_undefined(reg + i);
  } else if (!format.keeps_other_half) {
    for (int i = 0; i < format.registers(); ++i) wave.define(reg + i, from.lanes);
  } else if (wave.undefined[reg] & from.lanes) {
    for (const int lane : EachLane{from.lanes})
      wave.undefined_bits(reg)[lane] &= format.high ? 0xffff : 0xffff0000;
    wave.summarize_undefined(reg);
  }
}

void load_zeros(Wave& wave, uint64_t lanes, const DataFormat& format, uint16_t reg) {
  std::array<uint8_t, 16> zeros{};
  Places from;
  from.lanes = lanes;
  from.at.fill(zeros.data());
  load(wave, from, format, reg);
}

void store(Wave& wave, const Places& to, const DataFormat& format, uint16_t reg) {
  if (to.shadow != 0) {
    const auto* undefined = &wave.undefined[reg];
    if (format.bytes == 16 && (undefined[0] | undefined[1] | undefined[2] | undefined[3]) == 0) {
      for (const int lane : EachLane{to.lanes}) std::memset(to.at[lane] + to.shadow, 0, 16);
    } else {
      pack(to, to.shadow, format, wave.undefined_bits(reg));
    }
  } else if (format.bytes >= 4) {
    require_defined(wave, reg, format.registers(), to.lanes, "memory");
  } else {
    const uint64_t stored = low_bits(8 * format.bytes) << (format.high ? 16 : 0);
    for (const int lane : EachLane{wave.undefined[reg] & to.lanes})
      if (wave.undefined_bits(reg)[lane] & stored) report_undefined(wave, lane, "memory");
  }
  pack(to, 0, format, wave.v(reg));
}

Places read_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes, int side) {
  const Places places = locate_in_lds(wave, addresses, bytes, lanes, side);
  if (wave.group->sanitize) wave.group->races.read(wave, {addresses.data(), bytes, places.lanes});
  return places;
}

Places write_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes,
                 const LaneBytes& data, int side) {
  const Places places = locate_in_lds(wave, addresses, bytes, lanes, side);
  if (wave.group->sanitize)
    wave.group->races.write(wave, {addresses.data(), bytes, places.lanes},
                            reinterpret_cast<const uint8_t*>(&data));
  return places;
}

Places update_lds(Wave& wave, const Row& addresses, uint32_t bytes, uint64_t lanes, bool returns) {
  const Places places = locate_in_lds(wave, addresses, bytes, lanes, 0);
  if (wave.group->sanitize)
    wave.group->races.atomic(wave, {addresses.data(), bytes, places.lanes}, returns);
  if (auto& races = wave.group->global_races) races->order.lds_atomic(wave, returns);
  return places;
}

void store_lds(Wave& wave, const Row& addresses, uint64_t lanes, const DataFormat& format,
               uint16_t reg, int side) {
  LaneBytes data;
  if (wave.group->sanitize) {
    Places staged;
    staged.lanes = lanes;
    for (int lane = 0; lane < kRow; ++lane) staged.at[lane] = data[lane].data();
    pack(staged, 0, format, wave.v(reg));
  }
  store(wave, write_lds(wave, addresses, format.bytes, lanes, data, side), format, reg);
}

}  // namespace rocke::emu
