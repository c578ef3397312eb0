// The vector ALU as a table. A row is a name and a function of one lane:
//
//   t.add("lshl_add_u32", [](u32 a, u32 b, u32 c) { return (a << (b & 31)) + c; });
//
// The function's types say how to read each operand and write the result. Encodings, modifiers,
// EXEC, SDWA, DPP and packing are vector.cpp's business, and the same for every row.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "emulator/isa/binder.h"

namespace rocke::emu {

using u8 = uint8_t;    // NOLINT(readability-identifier-naming)
using u16 = uint16_t;  // NOLINT(readability-identifier-naming)
using u32 = uint32_t;  // NOLINT(readability-identifier-naming)
using u64 = uint64_t;  // NOLINT(readability-identifier-naming)
using i16 = int16_t;   // NOLINT(readability-identifier-naming)
using i32 = int32_t;   // NOLINT(readability-identifier-naming)
using i64 = int64_t;   // NOLINT(readability-identifier-naming)

// 16-bit floats compute as doubles, which is exact enough to round only once. A row's f16 result
// stays a double until the unit has applied its modifiers and MODE.
struct F16 {
  F16(double value) : value(value) {}
  F16(std::in_place_t, u32 bits) : value(from_f16(bits)), bits(bits & 0xffff) {}
  operator double() const { return value; }
  double value;
  u32 bits = 0;  // of an operand
};

struct Bf16 {
  Bf16(double value) : bits(encode_float(value, kBf16)) {}  // NOLINT(google-explicit-constructor)
  Bf16(std::in_place_t, u32 bits) : bits(bits & 0xffff) {}
  operator double() const { return from_bf16(bits); }  // NOLINT(google-explicit-constructor)
  u32 bits;
};

// A register's bits, with the meaning that `kType` gives them.
template <Type kType>
struct Tagged {
  Tagged(std::in_place_t, u32 bits) : bits(bits) {}
  u32 bits;
};
using F16Pair = Tagged<Type::F16Pair>;
using Bf16Pair = Tagged<Type::Bf16Pair>;
using Parameter = Tagged<Type::Parameter>;
using Mode = Tagged<Type::Mode>;

// Number `i` of a pair, from the low one. A pair of f32 takes two registers.
inline float item_of(F16Pair pair, int i) { return from_f16(pair.bits >> 16 * i); }
inline float item_of(Bf16Pair pair, int i) { return from_bf16(pair.bits >> 16 * i); }
inline float item_of(u64 pair, int i) { return as_float(pair >> 32 * i); }

// In a Mode, for the GPU whose fp8 is FNUZ. The register does not use this bit.
constexpr u32 kModeFnuz = 1U << 31;

// A result and the lane's bit of a second, scalar result.
template <class T>
struct WithCarry {
  T value;
  bool carry;
};

template <class T>
inline constexpr Type kTypeOf = sizeof(T) == 1   ? Type::B8
                                : sizeof(T) == 2 ? Type::B16
                                : sizeof(T) == 4 ? Type::B32
                                                 : Type::B64;
template <>
inline constexpr Type kTypeOf<bool> = Type::Bit;
template <>
inline constexpr Type kTypeOf<i64> = Type::I64;
template <>
inline constexpr Type kTypeOf<float> = Type::F32;
template <>
inline constexpr Type kTypeOf<double> = Type::F64;
template <>
inline constexpr Type kTypeOf<F16> = Type::F16;
template <>
inline constexpr Type kTypeOf<Bf16> = Type::Bf16;
template <Type kType>
inline constexpr Type kTypeOf<Tagged<kType>> = kType;
template <class T>
inline constexpr Type kTypeOf<WithCarry<T>> = kTypeOf<T>;

// A lane's upper 32 bits are one row further on, as in the register file, and its carry two.
template <class T>
T load_lane(const u32* lane) {
  if constexpr (std::is_class_v<T>) {
    return T(std::in_place, *lane);
  } else if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(lane[0] | u64{lane[kRow]} << 32);
  } else if constexpr (sizeof(T) == 4) {
    return std::bit_cast<T>(*lane);
  } else {
    return static_cast<T>(*lane);
  }
}

template <class T>
void store_lane(u32* lane, T value) {
  if constexpr (requires { value.carry; }) {
    store_lane(lane, value.value);
    lane[2 * kRow] = value.carry;
  } else if constexpr (std::is_same_v<T, F16>) {
    store_lane(lane, value.value);
  } else if constexpr (std::is_class_v<T>) {
    *lane = value.bits;
  } else if constexpr (std::is_same_v<T, bool>) {
    lane[2 * kRow] = value;
  } else if constexpr (sizeof(T) == 8) {
    lane[0] = static_cast<u32>(std::bit_cast<u64>(value));
    lane[kRow] = static_cast<u32>(std::bit_cast<u64>(value) >> 32);
  } else if constexpr (sizeof(T) == 4) {
    *lane = std::bit_cast<u32>(value);
  } else {
    *lane = static_cast<std::make_unsigned_t<T>>(value);
  }
}

constexpr size_t kMostSources = 4;
using SourceLanes = std::array<const u32*, kMostSources>;

enum VectorFlag : u8 {
  kAccumulates = 1,     // the result register is also the last source
  kTranscendental = 2,  // in f32, these flush subnormals whatever the mode
  kKeepsOtherHalf = 4,  // of a register that gets a 16-bit result, even on CDNA
  kIgnoresMode = 8,     // neither rounds nor flushes
  kDot = 16,
  kKeepsHalfSubnormals = 32,  // and is refused under a MODE that flushes them
};

struct VectorRow {
  void (*run)(u32* __restrict result, SourceLanes sources);  // on 32 lanes
  Type result;
  std::array<Type, kMostSources> sources;
  bool carries;
  u8 flags;
};

class VectorTable : public Table<VectorRow> {
 public:
  // Names have no "v_". A row whose name ends in "+clamp" is an integer row's saturating form.
  template <class F>
  void add(std::string_view names, F, u8 flags = 0) {
    insert(names, make_row<F>(&F::operator(), flags));
  }

 private:
  template <class F, class... Sources, size_t... kIndex>
  static void run_lanes(u32* __restrict result, SourceLanes in, std::index_sequence<kIndex...>) {
    for (int lane = 0; lane < 32; ++lane)
      store_lane(result + lane, F{}(load_lane<Sources>(in[kIndex] + lane)...));
  }

  template <class F, class... Sources>
  static void run(u32* __restrict result, SourceLanes in) {
    run_lanes<F, Sources...>(result, in, std::index_sequence_for<Sources...>{});
  }

  template <class F, class Result, class... Sources>
  static constexpr VectorRow make_row(Result (F::*)(Sources...) const, u8 flags) {
    return {run<F, Sources...>, kTypeOf<Result>, {kTypeOf<Sources>...}, requires(Result result) {
              result.carry;
            }, flags};
  }  // namespace rocke::emu
};

void add_integer_rows(VectorTable& t);
void add_float_rows(VectorTable& t);
void add_conversion_rows(VectorTable& t);

// Bits of the Parameter of a comparison: the outcomes for which it holds.
constexpr u32 kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8;

template <class T>
bool compare(T a, T b, Parameter holds) {
  return (holds.bits & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered)) != 0;
}

}  // namespace rocke::emu
