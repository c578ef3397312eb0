#include "support/printable.h"

#include <algorithm>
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
