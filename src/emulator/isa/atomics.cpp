// Atomic operations, the same in LDS and in global memory.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "emulator/isa/transfer.h"
#include "emulator/sanitizer/undefined.h"
#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

using Word = uint64_t;
using AtomicFunction = Word (*)(Word old, Word data, Word second);

double f32(Word bits) { return as_float(static_cast<uint32_t>(bits)); }
double f64(Word bits) { return std::bit_cast<double>(bits); }
Word of_f32(double value) { return as_bits(static_cast<float>(value)); }
Word of_f64(double value) { return std::bit_cast<Word>(value); }

// An operation on f32. Its third argument is MODE's two bits that keep subnormals.
template <double (*kFunction)(double, double)>
Word on_singles(Word old, Word x, Word keeps) {
  const auto flushed = [](Word bits, bool kept) {
    return kept || (bits & 0x7f800000) != 0 ? bits : bits & 0x80000000;
  };
  return flushed(of_f32(kFunction(f32(flushed(old, keeps & 1)), f32(flushed(x, keeps & 1)))),
                 keeps & 2);
}

double sum_of(double a, double b) { return a + b; }

Word add_pairs(Word a, Word b, const FloatFormat& format) {
  const auto sum = [&](int shift) {
    return Word{encode_float(
               double{decode_float(a >> shift, format)} + decode_float(b >> shift, format), format)}
           << shift;
  };
  return sum(0) | sum(16);
}

// Rows without a type serve 32 and 64 bits.
Table<AtomicFunction> make_atomics() {
  Table<AtomicFunction> t;
  t.insert("swap wrxchg storexchg", [](Word, Word x, Word) { return x; });
  t.insert("cmpswap cmpst cmpstore",
           [](Word old, Word x, Word wanted) { return old == wanted ? x : old; });
  t.insert("add", [](Word old, Word x, Word) { return old + x; });
  t.insert("sub", [](Word old, Word x, Word) { return old - x; });
  t.insert("rsub", [](Word old, Word x, Word) { return x - old; });
  t.insert("csub sub_clamp", [](Word old, Word x, Word) { return old < x ? 0 : old - x; });
  t.insert("cond_sub", [](Word old, Word x, Word) { return old < x ? old : old - x; });
  t.insert("inc", [](Word old, Word x, Word) { return old >= x ? 0 : old + 1; });
  t.insert("dec", [](Word old, Word x, Word) { return old == 0 || old > x ? x : old - 1; });
  t.insert("and", [](Word old, Word x, Word) { return old & x; });
  t.insert("or", [](Word old, Word x, Word) { return old | x; });
  t.insert("xor", [](Word old, Word x, Word) { return old ^ x; });
  t.insert("mskor", [](Word old, Word mask, Word x) { return (old & ~mask) | x; });
  t.insert("umin min", [](Word old, Word x, Word) { return std::min(old, x); });
  t.insert("umax max", [](Word old, Word x, Word) { return std::max(old, x); });
  t.insert("smin min_i32", [](Word old, Word x, Word) {
    return sign_extend(x, 32) < sign_extend(old, 32) ? x : old;
  });
  t.insert("smax max_i32", [](Word old, Word x, Word) {
    return sign_extend(x, 32) > sign_extend(old, 32) ? x : old;
  });
  t.insert("smin_x2 min_i64", [](Word old, Word x, Word) {
    return static_cast<int64_t>(x) < static_cast<int64_t>(old) ? x : old;
  });
  t.insert("smax_x2 max_i64", [](Word old, Word x, Word) {
    return static_cast<int64_t>(x) > static_cast<int64_t>(old) ? x : old;
  });
  t.insert("add_f32", on_singles<sum_of>);
  t.insert("min_f32", on_singles<min_number>);
  t.insert("max_f32", on_singles<max_number>);
  t.insert("add_f64", [](Word old, Word x, Word) { return of_f64(f64(old) + f64(x)); });
  t.insert("min_f64", [](Word old, Word x, Word) { return of_f64(min_number(f64(old), f64(x))); });
  t.insert("max_f64", [](Word old, Word x, Word) { return of_f64(max_number(f64(old), f64(x))); });
  t.insert("pk_add_f16", [](Word old, Word x, Word) { return add_pairs(old, x, kF16); });
  t.insert("pk_add_bf16", [](Word old, Word x, Word) { return add_pairs(old, x, kBf16); });
  return t;
}

// Other workgroups may be at the same address on other threads.
template <class T>
Word update(uint8_t* place, AtomicFunction function, Word data, Word second) {
  const std::atomic_ref<T> cell(*reinterpret_cast<T*>(place));
  T old = cell.load();
  while (!cell.compare_exchange_weak(old, static_cast<T>(function(old, data, second)))) {
  }
  return old;
}

Word read_lane(const uint32_t* lane, uint32_t bytes) {
  return lane[0] | (bytes == 8 ? Word{lane[kRow]} << 32 : 0);
}

void write_lane(uint32_t* lane, uint32_t bytes, Word value) {
  lane[0] = static_cast<uint32_t>(value);
  if (bytes == 8) lane[kRow] = static_cast<uint32_t>(value >> 32);
}

}  // namespace

std::optional<Atomic> parse_atomic(std::string name) {
  static const auto kTable = make_atomics();
  Atomic atomic;
  atomic.bytes = name.ends_with("64") || name.ends_with("_x2") ? 8 : 4;
  atomic.has_second = name.starts_with("cmps") || name.starts_with("mskor");
  const AtomicFunction* function = kTable.find(name);
  for (const char* suffix : {"_x2", "_b32", "_b64", "_u32", "_u64"})
    if (!function && strip_suffix(name, suffix)) function = kTable.find(name);
  if (!function) return std::nullopt;
  atomic.function = *function;
  return atomic;
}

bool Atomic::is_aligned(const Wave& wave, const uint8_t* place, int lane) const {
  if (reinterpret_cast<uintptr_t>(place) % bytes == 0) return true;
  wave.group->report(wave, FaultKind::OutOfBounds, [&] {
    return Finding{FaultKind::OutOfBounds,
                   format("an atomic's address must be a multiple of {}", bytes), lane};
  });
  return false;
}

Word Atomic::apply(uint8_t* place, Word x, Word y) const {
  return bytes == 8 ? update<uint64_t>(place, function, x, y)
                    : update<uint32_t>(place, function, x, y);
}

void Atomic::run(Wave& wave, const Places& places) const {
  if (places.shadow == 0) {
    require_defined(wave, data, registers(), places.lanes, "memory");
    if (has_second) require_defined(wave, second, registers(), places.lanes, "memory");
  }
  ShadowedMemory& lds = wave.group->lds;
  uint64_t dropped = places.dropped;
  for (const int lane : EachLane{places.lanes}) {
    uint8_t* place = places.at[lane];
    if (!is_aligned(wave, place, lane)) {
      dropped |= 1ULL << lane;
      continue;
    }
    // LDS follows MODE, and global memory keeps subnormals.
    const auto offset =
        reinterpret_cast<uintptr_t>(place) - reinterpret_cast<uintptr_t>(lds.data());
    const Word keeps = offset < lds.size() ? wave.mode >> 4 & 3 : 3;
    const Word x = read_lane(wave.v(data) + lane, bytes);
    const Word y = has_second ? read_lane(wave.v(second) + lane, bytes) : keeps;
    const Word old = apply(place, x, y);

    // As in registers, the undefined bits are those that change when undefined inputs do.
    Word old_undefined = 0;
    if (places.shadow != 0) {
      std::memcpy(&old_undefined, place + places.shadow, bytes);
      const Word x_undefined = read_lane(wave.undefined_bits(data) + lane, bytes);
      const Word actual = function(old, x, y);
      const Word undefined = (actual ^ function(old ^ old_undefined, x ^ x_undefined, y)) |
                             (actual ^ function(old & ~old_undefined, x & ~x_undefined, y));
      std::memcpy(place + places.shadow, &undefined, bytes);
    }
    if (!result) continue;
    write_lane(wave.v(*result) + lane, bytes, old);
    write_lane(wave.undefined_bits(*result) + lane, bytes, old_undefined);
  }
  if (!result) return;
  for (int i = 0; i < registers(); ++i) wave.summarize_undefined(*result + i);
  if (dropped != 0) load_zeros(wave, dropped, {bytes}, *result);
}

}  // namespace rocke::emu
