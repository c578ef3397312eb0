// Reading a file in parts, and saving one so that nobody meets half of it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace rocke {

// Each read names its offset. A file's own position would be shared with every forked child.
class InputFile {
 public:
  // A failure, here or in a read, is a ValueError.
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  uint64_t size() const;
  // False if the file ends before `to` is full.
  bool read(uint64_t offset, std::span<uint8_t> to) const;

 private:
  std::string path_;
  int descriptor_;
};

// Writes a new file beside `path` and renames it. Symbolic links are followed, and the old file's
// permissions are kept. What cannot be replaced is written in place: a device, a pipe, /dev/stdout,
// or a file whose folder forbids it. A failure is a ValueError.
void replace_file(const std::string& path, std::span<const uint8_t> contents);
// The same, but it gives the errno of a failure, or 0.
int try_replace_file(const std::string& path, std::span<const uint8_t> contents);

}  // namespace rocke
