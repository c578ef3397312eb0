// Bytes: reading them from files, and checking them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rocke::recipe {

using Bytes = std::vector<uint8_t>;

inline std::string_view as_text(std::span<const uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}
inline std::span<const uint8_t> as_bytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}
inline void append(Bytes& to, std::span<const uint8_t> more) {
  to.insert(to.end(), more.begin(), more.end());
}

// Big-endian, as CBOR's numbers are.
void append_number(Bytes& to, uint64_t number, int width);
uint64_t read_number(std::span<const uint8_t> bytes);

// zlib's CRC-32. `earlier` continues one.
uint32_t crc32(std::span<const uint8_t> bytes, uint32_t earlier = 0);

// A file that cannot be read, or that has over `limit` bytes, is a ValueError.
Bytes read_file(const std::string& path, size_t limit);

// Fails with the reason that errno gives. `action` is "read" or "write".
[[noreturn]] void fail_on_file(std::string_view action, const std::string& path);

}  // namespace rocke::recipe
