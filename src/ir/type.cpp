#include "ir/type.h"

#include <charconv>

#include "support/error.h"

namespace rocke::ir {
namespace {

bool is_unsigned(DType type) { return type >= DType::U8 && type <= DType::U64; }
bool is_only_stored(DType type) { return type >= DType::E8M0; }

std::optional<DType> find_element(std::string_view text) {
  const auto type = find_dtype(text);
  if (!type || name(*type) != text || is_unsigned(*type) || is_only_stored(*type))
    return std::nullopt;
  return type;
}

}  // namespace

Type Type::vector(DType element, int64_t count) {
  if (count < 1 || count > kMaxVectorCount)
    fail("a vector has 1 to {} elements, not {}.", kMaxVectorCount, count);
  if (is_unsigned(element))
    fail<TypeError>("the IR's integers have no sign: use i{} for {}.", rocke::bits(element),
                    name(element));
  if (is_only_stored(element))
    fail<TypeError>("the IR has no {}: use i8 for its bytes.", name(element));
  Type type(element);
  type.count = static_cast<uint16_t>(count);
  return type;
}

Type Type::pointer(DType pointee, Space space) {
  Type type = vector(pointee, 1);
  type.space = space;
  return type;
}

std::string to_string(Type type) {
  switch (type.space) {
    case Space::Global: return format("ptr<{},global>", name(type.element));
    case Space::Lds: return format("ptr<{},lds>", name(type.element));
    case Space::Buffer: return "buffer";
    case Space::TensorMap: return "tensormap";
    case Space::None: break;
  }
  if (type.count == 1) return std::string(name(type.element));
  return format("{}x{}", name(type.element), type.count);
}

std::optional<Type> find_type(std::string_view text) {
  if (text == "buffer") return Type::buffer();
  if (text == "tensormap") return Type::tensor_map();
  if (text.starts_with("ptr<")) {
    const size_t comma = text.find(',');
    if (comma == std::string_view::npos) return std::nullopt;
    const auto pointee = find_element(text.substr(4, comma - 4));
    const std::string_view space = text.substr(comma);
    if (!pointee || (space != ",global>" && space != ",lds>")) return std::nullopt;
    return Type::pointer(*pointee, space == ",lds>" ? Space::Lds : Space::Global);
  }
  const size_t x = text.find('x');
  const auto element = find_element(text.substr(0, x));
  if (!element) return std::nullopt;
  if (x == std::string_view::npos) return Type(*element);
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data() + x + 1, end, count).ptr != end) return std::nullopt;
  if (count < 2 || count > kMaxVectorCount) return std::nullopt;
  return Type::vector(*element, count);
}

}  // namespace rocke::ir
