// Element types, shared by tensors and the IR.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace rocke {

// The IR's integers have no sign: the unsigned types here are for tensors only.
enum class DType : uint8_t {
  I1,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  F16,
  BF16,
  F32,
  F64,
  TF32,
  FP8E4M3,
  BF8E5M2,
  FP8E4M3FNUZ,
  BF8E5M2FNUZ,
  // These too are for tensors only. Each element has a byte of its own, and is in its low bits.
  E8M0,
  FP6E2M3,
  FP6E3M2,
  FP4E2M1,
  FP4E2M1X2,  // two, the first in the low bits
  I4,
  U4,
};

// The short name that the IR prints: "f16", "bf16", "i32".
std::string_view name(DType type);
// The name that NumPy and ml_dtypes use: "float16", "bfloat16", "int32".
std::string_view numpy_name(DType type);
int bits(DType type);
// Size in memory; a bool takes one byte.
inline int bytes(DType type) { return (bits(type) + 7) / 8; }
// The signed integer of the same size.
inline DType bits_type(DType type) {
  const int size = bytes(type);
  return size == 1 ? DType::I8 : size == 2 ? DType::I16 : size == 4 ? DType::I32 : DType::I64;
}
inline bool is_integer(DType type) { return type <= DType::U64 || type >= DType::I4; }
inline bool is_float(DType type) { return !is_integer(type); }

// Any usual spelling, in any case: "fp16", "F16", "float16", "half".
std::optional<DType> find_dtype(std::string_view spelling);
DType parse_dtype(std::string_view spelling);

}  // namespace rocke
