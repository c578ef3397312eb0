#include "toolchain/cache.h"

#include <llvm/Support/BLAKE3.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>

#include "support/error.h"
#include "support/parse.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke {
namespace {

namespace fs = std::filesystem;

using Digest = std::array<uint8_t, 32>;

// Each has an equal share of the limit, so storing an entry lists only a sixteenth of the cache.
constexpr std::string_view kShelves = "0123456789abcdef";
constexpr std::string_view kExtension = ".kernel";
constexpr size_t kNameLength = 2 * sizeof(Digest);
constexpr uint32_t kDefaultMegabytes = 1024;

Digest digest_of(std::string_view text, std::span<const uint8_t> bytes = {}) {
  llvm::BLAKE3 hash;
  hash.update(llvm::StringRef(text.data(), text.size()));
  hash.update(llvm::ArrayRef(bytes.data(), bytes.size()));
  return hash.final();
}

std::string name_of(std::string_view key) {
  return join(digest_of(key), "", [](uint8_t byte) { return format("{:02x}", byte); });
}

fs::path shelf_of(const std::string& folder, char first) {
  return fs::path(folder) / "kernels" / std::string{first};
}

struct Entry {
  fs::path path;
  uint64_t bytes;
  fs::file_time_type used;
};

// The cache's own files, also those that a killed process left half written.
std::vector<Entry> entries_on(const fs::path& shelf) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(shelf, error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    if (name.find_first_not_of(kShelves) != kNameLength || !name.ends_with(kExtension)) continue;
    std::error_code gone;
    const uint64_t bytes = file->file_size(gone);
    if (!gone) entries.push_back({file->path(), bytes, file->last_write_time(gone)});
  }
  return entries;
}

void trim(const fs::path& shelf, uint64_t limit) {
  std::vector<Entry> entries = entries_on(shelf);
  std::ranges::sort(entries, std::greater{}, &Entry::used);
  uint64_t total = 0;
  std::error_code ignored;
  for (const Entry& entry : entries)
    if ((total += entry.bytes) > limit) fs::remove(entry.path, ignored);
}

}  // namespace

KernelCache KernelCache::from_environment() {
  uint32_t megabytes = kDefaultMegabytes;
  if (const auto text = environment("ROCKE_CACHE_MB")) {
    const auto number = parse_number<uint32_t>(*text);
    if (!number)
      fail("ROCKE_CACHE_MB is {}, but must be a whole number of MiB; 0 turns the cache off.",
           in_quotes(*text));
    megabytes = *number;
  }
  if (megabytes == 0) return {};
  const std::string usual = user_folder("XDG_CACHE_HOME", ".cache").value_or("");
  return {environment("ROCKE_CACHE_DIR").value_or(usual), uint64_t{megabytes} << 20};
}

std::optional<std::vector<uint8_t>> KernelCache::find(std::string_view key) const {
  if (folder.empty()) return std::nullopt;
  const std::string name = name_of(key);
  const fs::path path = shelf_of(folder, name[0]) / (name + std::string(kExtension));
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error || size < sizeof(Digest) || size > limit_bytes) return std::nullopt;
  Digest recorded{};
  std::vector<uint8_t> binary(size - sizeof(Digest));
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(recorded.data()), sizeof(Digest));
  file.read(reinterpret_cast<char*>(binary.data()), std::ssize(binary));
  if (!file || recorded != digest_of(name, binary)) return std::nullopt;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return binary;
}

void KernelCache::store(std::string_view key, std::span<const uint8_t> binary) const {
  const uint64_t share = limit_bytes / kShelves.size();
  if (folder.empty() || sizeof(Digest) + binary.size() > share) return;
  const std::string name = name_of(key);
  const fs::path shelf = shelf_of(folder, name[0]);
  std::error_code error;
  // What is here is run on the GPU, so nobody else may write to it.
  if (fs::create_directories(shelf.parent_path(), error))
    fs::permissions(shelf.parent_path(), fs::perms::group_write | fs::perms::others_write,
                    fs::perm_options::remove, error);
  fs::create_directory(shelf, shelf.parent_path(), error);

  std::random_device random;
  const fs::path partial = shelf / format("{}.{:x}{:x}{}", name, random(), random(), kExtension);
  const Digest digest = digest_of(name, binary);
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(digest.data()), sizeof(Digest));
  file.write(reinterpret_cast<const char*>(binary.data()), std::ssize(binary));
  file.close();
  if (file) fs::rename(partial, shelf / (name + std::string(kExtension)), error);
  fs::remove(partial, error);
  trim(shelf, share);
}

KernelCache::Usage KernelCache::usage() const {
  Usage usage;
  if (folder.empty()) return usage;
  for (const char shelf : kShelves) {
    for (const Entry& entry : entries_on(shelf_of(folder, shelf))) {
      ++usage.entries;
      usage.bytes += entry.bytes;
    }
  }
  return usage;
}

}  // namespace rocke
