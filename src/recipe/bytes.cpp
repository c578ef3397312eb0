#include "recipe/bytes.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "support/error.h"
#include "support/text.h"

namespace rocke::recipe {

void append_number(Bytes& to, uint64_t number, int width) {
  while (width-- > 0) to.push_back(static_cast<uint8_t>(number >> (8 * width)));
}

uint64_t read_number(std::span<const uint8_t> bytes) {
  uint64_t number = 0;
  for (const uint8_t byte : bytes) number = number << 8 | byte;
  return number;
}

// The runtime links no library, so this is not taken from zlib.
uint32_t crc32(std::span<const uint8_t> bytes, uint32_t earlier) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit)
        table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320;
    }
    return table;
  }();
  uint32_t remainder = ~earlier;
  for (const uint8_t byte : bytes) remainder = remainder >> 8 ^ kTable[(remainder ^ byte) & 0xFF];
  return ~remainder;
}

void fail_on_file(std::string_view action, const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot {} {}: {}.", action, in_quotes(path), reason);
}

Bytes read_file(const std::string& path, size_t limit) {
  std::ifstream file(path, std::ios::binary);
  Bytes bytes;
  for (std::string chunk(size_t{1} << 16, '\0'); file;) {
    file.read(chunk.data(), static_cast<std::streamsize>(chunk.size()));
    append(bytes, as_bytes(chunk).first(static_cast<size_t>(file.gcount())));
    if (bytes.size() > limit) fail("{} is over the limit of {} bytes.", in_quotes(path), limit);
  }
  if (!file.eof()) fail_on_file("read", path);
  return bytes;
}

}  // namespace rocke::recipe
