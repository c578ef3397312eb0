// An array that a kernel's author allocated in LDS. The sanitizer keeps each access inside its own.
#pragma once

#include <cstdint>
#include <string>

namespace rocke {

struct LdsArray {
  std::string name;  // for messages; may be empty
  uint32_t start = 0, bytes = 0;

  auto operator<=>(const LdsArray&) const = default;
};

// The offset at which the kernel language accesses an array when an index is outside its shape.
inline constexpr int kOffsetOfBadIndex = 1 << 20;

}  // namespace rocke
