// Every call to the operating system is behind this header, so that a port has one place to change.
#pragma once

#include <span>
#include <string>

namespace rocke {

// A file that lives in memory, for libraries that read only from a path.
class MemoryFile {
 public:
  explicit MemoryFile(std::span<const char> contents);
  ~MemoryFile();
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  std::string path() const;

 private:
  int descriptor_;
};

}  // namespace rocke
