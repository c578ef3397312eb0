#include "support/text.h"

#include <algorithm>
#include <charconv>
#include <cstdint>

#include "support/format.h"

namespace rocke {
namespace {

// The bytes of the character that `text` starts with; 0 if that is not UTF-8.
size_t character_length(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<uint8_t>(text[i]) : 0; };
  const int lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  // These bounds leave out overlong forms, surrogates and what is past U+10FFFF.
  const int least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const int most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < least || byte(1) > most) return 0;
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  for (size_t i = 2; i < length; ++i)
    if ((byte(i) & 0xC0) != 0x80) return 0;
  return length;
}

}  // namespace

std::string normalized(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  std::string result(text.substr(first, text.find_last_not_of(kSpace) - first + 1));
  for (char& c : result)
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  return result;
}

std::string escaped(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\')
      result += c;
    else
      result += format("\\{:02X}", static_cast<unsigned char>(c));
  }
  return result + '"';
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kLongest = 120;
  size_t kept = std::min(text.size(), kLongest);
  while (kept > 0 && kept < text.size() && (text[kept] & 0xC0) == 0x80) --kept;  // whole UTF-8
  return '"' + printable(text.substr(0, kept)) + (kept < text.size() ? "...\"" : "\"");
}

std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> pieces;
  for (size_t end = 0; (end = text.find(separator)) != std::string_view::npos;) {
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  pieces.push_back(text);
  return pieces;
}

bool is_identifier(std::string_view text) {
  const auto digit = [](char c) { return c >= '0' && c <= '9'; };
  const auto word = [&](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || digit(c);
  };
  return !text.empty() && !digit(text[0]) && std::ranges::all_of(text, word);
}

std::string percent_escaped(std::string_view text) {
  return join(text, "", [](char c) {
    return c <= ' ' || c > '~' || c == '%' ? format("%{:02X}", static_cast<uint8_t>(c))
                                           : std::string(1, c);
  });
}

std::string percent_unescaped(std::string_view word) {
  std::string text;
  for (size_t i = 0; i < word.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = word.data() + i + 1;
    const bool escape = word[i] == '%' && i + 2 < word.size() &&
                        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    text += escape ? static_cast<char>(byte) : word[i];
    i += escape ? 2 : 0;
  }
  return text;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    const size_t length = first < ' ' || first == 0x7F ? 0 : character_length(text);
    result += length > 0 ? std::string(text.substr(0, length)) : format("\\x{:02x}", first);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

}  // namespace rocke
