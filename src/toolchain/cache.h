// Compiled kernels on disk. It takes no locks: an entry appears whole by a rename, and carries a
// digest of its key and contents. Whatever goes wrong with the folder only makes it miss.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

struct KernelCache {
  struct Usage {
    uint64_t entries = 0, bytes = 0;
  };

  std::string folder;  // empty if the cache is off
  uint64_t limit_bytes = 0;

  // From ROCKE_CACHE_DIR and ROCKE_CACHE_MB. A limit that is not a number is a ValueError.
  static KernelCache from_environment();

  std::optional<std::vector<uint8_t>> find(std::string_view key) const;
  // Past the limit, the entries that were used longest ago go.
  void store(std::string_view key, std::span<const uint8_t> binary) const;
  Usage usage() const;
};

}  // namespace rocke
