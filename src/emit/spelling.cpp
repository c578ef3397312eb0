#include "emit/spelling.h"

#include <bit>

#include "support/format.h"
#include "support/numbers.h"

namespace rocke::emit {
namespace {

using ir::Space;
using ir::Type;

int address_space(Space space) {
  switch (space) {
    case Space::Global: return 1;
    case Space::Lds: return 3;
    case Space::Buffer: return 8;
    default: return 0;
  }
}

// LLVM writes a float as the double of the same value. A cast would quiet a signalling NaN.
uint64_t as_double_bits(uint32_t single) {
  constexpr uint32_t kExponent = 0x7F800000;
  if ((single & kExponent) != kExponent)
    return std::bit_cast<uint64_t>(static_cast<double>(std::bit_cast<float>(single)));
  return uint64_t{single >> 31} << 63 | uint64_t{0x7FF} << 52 | uint64_t{single & 0x7FFFFF} << 29;
}

std::string scalar_constant(DType type, int64_t bits) {
  switch (type) {
    case DType::I1: return bits != 0 ? "true" : "false";
    case DType::F16: return format("0xH{:04X}", low_bits(bits, 16));
    case DType::BF16: return format("0xR{:04X}", low_bits(bits, 16));
    case DType::F32: return format("0x{:016X}", as_double_bits(static_cast<uint32_t>(bits)));
    case DType::F64: return format("0x{:016X}", static_cast<uint64_t>(bits));
    default: return std::to_string(bits);
  }
}

// Types without arithmetic (TF32, the 8-bit floats) are integers to LLVM.
std::string scalar_type(DType type) {
  switch (type) {
    case DType::F16: return "half";
    case DType::BF16: return "bfloat";
    case DType::F32: return "float";
    case DType::F64: return "double";
    default: return "i" + std::to_string(bits(type));
  }
}

// The type at the start of an argument such as "<4 x i16> %a" or "ptr addrspace(3) %p".
std::string_view leading_type(std::string_view argument) {
  if (argument.starts_with('<')) return argument.substr(0, argument.find('>') + 1);
  if (argument.starts_with("ptr addrspace")) return argument.substr(0, argument.find(')') + 1);
  return argument.substr(0, argument.find(' '));
}

}  // namespace

std::string llvm_type(Type type) {
  if (type.space == Space::TensorMap) return "ptr";
  if (!type.is_data()) return format("ptr addrspace({})", address_space(type.space));
  if (type.count == 1) return scalar_type(type.element);
  return format("<{} x {}>", type.count, scalar_type(type.element));
}

std::string mangled(Type type) {
  if (!type.is_data()) return format("p{}", address_space(type.space));
  const std::string element(type.is_float() ? name(type.element) : scalar_type(type.element));
  return type.count == 1 ? element : format("v{}{}", type.count, element);
}

Type as_bits(Type type) {
  if (type.bits() == 8) return DType::I8;
  if (type.bits() == 16) return DType::I16;
  return Type::vector(DType::I32, type.bits() / 32);
}

std::string llvm_constant(Type type, int64_t bits) {
  std::string scalar = scalar_constant(type.element, bits);
  if (type.count == 1) return scalar;
  if (bits == 0) return "zeroinitializer";
  return format("splat ({} {})", scalar_type(type.element), scalar);
}

std::string declaration_of(std::string_view call) {
  call.remove_prefix(call.find("call ") + 5);
  if (call.starts_with("nnan ")) call.remove_prefix(5);  // the call's flag, not the function's
  const size_t open = call.find('(', call.find('@'));
  std::string text = format("declare {}", call.substr(0, open + 1));
  int depth = 0;
  for (size_t i = open; i == open || depth > 0; ++i) {
    const char c = call.at(i);
    depth += static_cast<int>(c == '(' || c == '<') - static_cast<int>(c == ')' || c == '>');
    if (i == open && call[i + 1] != ')') text += leading_type(call.substr(i + 1));
    if (c == ',' && depth == 1) text += format(", {}", leading_type(call.substr(i + 2)));
  }
  return text + ')';
}

}  // namespace rocke::emit
