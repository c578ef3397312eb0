#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>
#include <random>
#include <system_error>
#include <tuple>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

namespace fs = std::filesystem;

// Where the links from `path` end. Nothing if one is in /proc, as /dev/stdout's is: that stands for
// an open file, whose holder would not see another put under its name.
std::optional<fs::path> name_to_replace(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  for (int links = 0; links <= kMostLinks; ++links) {
    const fs::path next = fs::read_symlink(path, error);
    if (error) return path;
    const fs::path folder = fs::canonical(fs::absolute(path, error).parent_path(), error);
    if (error || folder.native().starts_with("/proc/")) break;
    path = folder / next;
  }
  return std::nullopt;
}

// Closes the file too. This and the next two give an errno, or 0.
int write_and_close(int file, std::span<const uint8_t> contents, bool to_disk) {
  int error = 0;
  while (error == 0 && !contents.empty()) {
    const ssize_t written = write(file, contents.data(), contents.size());
    if (written < 0 && errno != EINTR) error = errno;
    if (written > 0) contents = contents.subspan(static_cast<size_t>(written));
  }
  if (error == 0 && to_disk && fsync(file) != 0 && errno != EINVAL) error = errno;
  return close(file) != 0 && error == 0 ? errno : error;
}

int write_in_place(const std::string& path, std::span<const uint8_t> contents) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  return file < 0 ? errno : write_and_close(file, contents, false);
}

int write_and_rename(const fs::path& name, const struct stat* old,
                     std::span<const uint8_t> contents) {
  std::random_device random;
  const fs::path partial = name.parent_path() / format(".rocke-{:x}{:x}", random(), random());
  const int file =
      open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, old ? 0600 : 0666);
  if (file < 0) return errno;
  if (old) {  // as far as this user and this file system allow
    std::ignore = fchown(file, static_cast<uid_t>(-1), old->st_gid);
    fchmod(file, old->st_mode & 0777);
    std::ignore = fchown(file, old->st_uid, static_cast<gid_t>(-1));
  }
  int error = write_and_close(file, contents, true);
  if (error == 0 && rename(partial.c_str(), name.c_str()) != 0) error = errno;
  if (error != 0) unlink(partial.c_str());
  return error;
}

// The folder is read-only or sticky, or the file is a mount point.
bool forbids_renaming(int error) {
  return error == EACCES || error == EPERM || error == EROFS || error == EBUSY;
}

[[noreturn]] void fail_to_read(const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot read {}: {}.", in_quotes(path), reason);
}

}  // namespace

InputFile::InputFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_to_read(path_);
}

InputFile::~InputFile() { close(descriptor_); }

uint64_t InputFile::size() const {
  const off_t end = lseek(descriptor_, 0, SEEK_END);
  if (end < 0) fail_to_read(path_);
  return static_cast<uint64_t>(end);
}

bool InputFile::read(uint64_t offset, std::span<uint8_t> to) const {
  for (size_t done = 0; done < to.size();) {
    const ssize_t got =
        pread(descriptor_, &to[done], to.size() - done, static_cast<off_t>(offset + done));
    if (got == 0) return false;
    if (got < 0 && errno != EINTR) fail_to_read(path_);
    if (got > 0) done += static_cast<size_t>(got);
  }
  return true;
}

int try_replace_file(const std::string& path, std::span<const uint8_t> contents) {
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  const std::optional<fs::path> name = name_to_replace(path);
  // Renaming would get round a file's being read-only.
  const bool replaceable =
      name && (!exists || (S_ISREG(old.st_mode) && access(path.c_str(), W_OK) == 0));
  const int error = replaceable ? write_and_rename(*name, exists ? &old : nullptr, contents) : 0;
  return !replaceable || forbids_renaming(error) ? write_in_place(path, contents) : error;
}

void replace_file(const std::string& path, std::span<const uint8_t> contents) {
  if (const int error = try_replace_file(path, contents))
    fail("cannot write {}: {}.", in_quotes(path), std::generic_category().message(error));
}

}  // namespace rocke
