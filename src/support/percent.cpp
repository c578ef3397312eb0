#include "support/percent.h"

#include <charconv>
#include <cstdint>

#include "support/format.h"

namespace rocke {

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

}  // namespace rocke
