// Saving a file so that neither a failure nor a reader of the old one meets half of it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace rocke {

// Writes a new file beside `path` and renames it. Symbolic links are followed, and the old file's
// permissions are kept. What cannot be replaced is written in place: a device, a pipe, /dev/stdout,
// or a file whose folder forbids it. A failure is a ValueError. python/rocke/_files.py is its twin.
void replace_file(const std::string& path, std::span<const uint8_t> contents);

}  // namespace rocke
