#include "recipe/stamp.h"

#include "recipe/replay.h"
#include "support/format.h"

namespace rocke::recipe {

std::string stamp_of(Kernel kernel) {
  uint64_t hash = 0xCBF29CE484222325;  // FNV-1a
  for (const char byte : finish(std::move(kernel)).text)
    hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return format("{:016x}", hash);
}

}  // namespace rocke::recipe
