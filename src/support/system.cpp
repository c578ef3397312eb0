#include "support/system.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <exception>
#include <system_error>
#include <thread>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

std::atomic<bool> exiting = false;

std::string descriptor_path(int descriptor) { return format("/proc/self/fd/{}", descriptor); }

// A process that is being started may hold the pipe open, so the reader does not wait for the end
// of the file, but for word that the writer is done.
class Pipe {
 public:
  Pipe() {
    if (pipe2(ends_.data(), O_CLOEXEC | O_NONBLOCK) != 0)
      fail<Error>("cannot make a pipe: {}", std::generic_category().message(errno));
  }
  ~Pipe() {
    finish_writing();
    close(ends_[0]);
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;

  std::string path() const { return descriptor_path(ends_[1]); }

  void finish_writing() {
    if (!done_.exchange(true)) close(ends_[1]);
  }

  std::vector<uint8_t> read_all() {
    constexpr int kPollMilliseconds = 50;
    std::vector<uint8_t> contents;
    std::array<uint8_t, 1 << 14> chunk;
    for (bool last = false; !last;) {
      pollfd wanted{.fd = ends_[0], .events = POLLIN};
      poll(&wanted, 1, kPollMilliseconds);
      last = done_;
      for (ssize_t got = 0; (got = read(ends_[0], chunk.data(), chunk.size())) > 0;)
        contents.insert(contents.end(), chunk.data(), chunk.data() + got);
    }
    return contents;
  }

 private:
  std::array<int, 2> ends_{};
  std::atomic<bool> done_ = false;
};

}  // namespace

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

std::string MemoryFile::path() const { return descriptor_path(descriptor_); }

std::vector<uint8_t> capture_file(const std::function<void(const std::string& path)>& write) {
  Pipe pipe;
  std::exception_ptr failure;
  // The new thread is the writer's, since LLD frees its input sections only when a thread ends.
  std::jthread writer([&] {
    try {
      write(pipe.path());
    } catch (...) {
      failure = std::current_exception();
    }
    pipe.finish_writing();
  });
  std::vector<uint8_t> contents = pipe.read_all();
  writer.join();
  if (failure) std::rethrow_exception(failure);
  return contents;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool environment_has(const char* name) { return std::getenv(name) != nullptr; }

std::optional<std::string> user_folder(const char* variable, const char* in_home) {
  if (const auto base = environment(variable); base && base->starts_with('/'))
    return *base + "/rocke";
  if (const auto home = environment("HOME")) return *home + '/' + in_home + "/rocke";
  return std::nullopt;
}

bool path_exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

bool may_read_and_write(const std::string& path) { return access(path.c_str(), R_OK | W_OK) == 0; }

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name, std::string& why_not) {
  if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) return SharedLibrary(handle);
  why_not = printable(dlerror());
  return std::nullopt;
}

std::optional<std::string> SharedLibrary::find_loaded(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    std::optional<std::string> found;
  } search{prefix};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto& state = *static_cast<Search*>(data);
        const std::string_view path = library->dlpi_name;
        if (path.substr(path.rfind('/') + 1).starts_with(state.prefix)) state.found = path;
        return state.found ? 1 : 0;
      },
      &search);
  return search.found;
}

void* SharedLibrary::symbol(const char* name) const { return dlsym(handle_, name); }

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? printable(map->l_name)
                                                                         : "";
}

bool process_is_exiting() { return exiting; }

void watch_for_exit() {
  if (std::atexit([] { exiting = true; }) != 0) fail<Error>("cannot register an exit handler");
}

std::string_view version() { return ROCKE_VERSION; }

}  // namespace rocke
