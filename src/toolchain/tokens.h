// Takes apart a line of AMD's assembly, or of the machine IR.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace rocke {

inline std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

// The pieces between any of `separators` that stand outside brackets.
inline std::vector<std::string_view> tokens(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> all;
  int depth = 0;
  for (size_t start = 0, i = 0; i <= text.size(); ++i) {
    if (i < text.size()) {
      depth += (text[i] == '(' || text[i] == '[') - (text[i] == ')' || text[i] == ']');
      if (depth > 0 || separators.find(text[i]) == std::string_view::npos) continue;
    }
    if (const std::string_view piece = trimmed(text.substr(start, i - start)); !piece.empty())
      all.push_back(piece);
    start = i + 1;
  }
  return all;
}

// Takes off the prefix and the suffix, if `text` has both.
inline bool strip(std::string_view& text, std::string_view prefix, std::string_view suffix = {}) {
  if (text.size() < prefix.size() + suffix.size() || !text.starts_with(prefix) ||
      !text.ends_with(suffix))
    return false;
  text = trimmed(text.substr(prefix.size(), text.size() - prefix.size() - suffix.size()));
  return true;
}

inline std::optional<int64_t> find_integer(std::string_view text) {
  const bool negative = strip(text, "-");
  if (!negative) strip(text, "+");
  const int base = strip(text, "0x") ? 16 : 10;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return static_cast<int64_t>(negative ? 0 - value : value);
}

}  // namespace rocke
