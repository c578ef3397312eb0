#include "support/system.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "support/error.h"

namespace rocke {

MemoryFile::MemoryFile(std::span<const char> contents)
    : descriptor_(memfd_create("rocke", MFD_CLOEXEC)) {
  while (descriptor_ >= 0) {
    if (contents.empty()) return;
    const ssize_t written = write(descriptor_, contents.data(), contents.size());
    if (written < 0 && errno != EINTR) break;
    if (written > 0) contents = contents.subspan(static_cast<size_t>(written));
  }
  const std::string reason = std::generic_category().message(errno);
  if (descriptor_ >= 0) close(descriptor_);
  fail<Error>("cannot make a file in memory: {}", reason);
}

MemoryFile::~MemoryFile() { close(descriptor_); }

std::string MemoryFile::path() const { return format("/proc/self/fd/{}", descriptor_); }

}  // namespace rocke
