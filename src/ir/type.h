// The types of IR values.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/dtype.h"

namespace rocke::ir {

// What a value refers to. Data refers to nothing.
enum class Space : uint8_t { None, Global, Lds, Buffer, TensorMap };

inline constexpr int kMaxVectorCount = 256;

struct Type {
  DType element = DType::I32;  // for a pointer, what it points to
  Space space = Space::None;
  uint16_t count = 1;  // above one for a vector

  constexpr Type() = default;
  constexpr Type(DType scalar) : element(scalar) {}  // NOLINT(google-explicit-constructor)

  static Type vector(DType element, int64_t count);
  static Type pointer(DType pointee, Space space);
  // AMD's descriptor of a range of global memory, which checks bounds.
  static Type buffer() { return pointer(DType::I8, Space::Buffer); }
  static Type tensor_map() { return pointer(DType::I8, Space::TensorMap); }

  bool is_data() const { return space == Space::None; }
  bool is_integer() const { return is_data() && rocke::is_integer(element); }
  // The floats that have arithmetic. TF32 and the 8-bit floats are only stored and multiplied.
  bool is_float() const { return is_data() && element >= DType::F16 && element <= DType::F64; }
  int bits() const { return rocke::bits(element) * count; }
  Type with_element(DType other) const { return vector(other, count); }

  bool operator==(const Type&) const = default;
};

// "i32", "f16x8", "ptr<f16,global>", "ptr<f32,lds>", "buffer", "tensormap".
std::string to_string(Type type);
std::optional<Type> find_type(std::string_view text);

}  // namespace rocke::ir
