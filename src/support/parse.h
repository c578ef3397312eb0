// First steps in reading text that users wrote.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace rocke {

// Empty unless all of `text` is one decimal number that fits.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (stop != text.data() + text.size() || error != std::errc()) return std::nullopt;
  return value;
}

inline std::string_view without_bom(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

}  // namespace rocke
