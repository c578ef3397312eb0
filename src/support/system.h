// Every call to the operating system is behind this header, files.h or fork.h.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

// What `write` writes to the path that it is given. The path is a pipe, so nothing reaches a disk.
std::vector<uint8_t> capture_file(const std::function<void(const std::string& path)>& write);

// The value of an environment variable; an empty one counts as unset.
std::optional<std::string> environment(const char* name);
// Whether it is set at all, even to nothing.
bool environment_has(const char* name);
// rocke's folder in the one that an XDG variable names, or else in `in_home` of the user's home.
std::optional<std::string> user_folder(const char* variable, const char* in_home);

bool path_exists(const std::string& path);
bool may_read_and_write(const std::string& path);

// A shared library, which stays loaded until the process ends: GPU drivers do not survive
// unloading.
class SharedLibrary {
 public:
  // On failure, `why_not` gets the loader's message.
  static std::optional<SharedLibrary> open(const std::string& name, std::string& why_not);
  // The path of a library in this process whose file name starts with `prefix`.
  static std::optional<std::string> find_loaded(std::string_view prefix);

  // Null if the library has no such symbol.
  void* symbol(const char* name) const;
  // For messages: see printable().
  std::string path() const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* handle_;
};

// Whether exit() has begun to run the handlers registered before the latest watch_for_exit().
bool process_is_exiting();
void watch_for_exit();

std::string_view version();

}  // namespace rocke
