// FNV-1a of 64 bits. Bundles and tuning stores hold its results, so they must not change.
#pragma once

#include <cstdint>
#include <string_view>

namespace rocke {

inline constexpr uint64_t kFnvOfNothing = 0xCBF29CE484222325;

// `hash` is that of the bytes before these.
constexpr uint64_t fnv(std::string_view bytes, uint64_t hash = kFnvOfNothing) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace rocke
