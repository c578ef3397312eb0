// The container of a bundle: named byte strings behind a sorted index.
//
// It is one CBOR map whose two byte strings have heads of fixed width, so any CBOR reader opens it
// and this one finds a name in a few small reads. Each record and each value has a checksum.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "recipe/bytes.h"

namespace rocke::recipe {

inline constexpr int kBundleVersion = 2;
inline constexpr size_t kMaxRecords = size_t{1} << 22;
inline constexpr size_t kMaxRecordNameBytes = size_t{1} << 17;
inline constexpr size_t kMaxRecordBytes = size_t{256} << 20;

bool looks_like_bundle(std::span<const uint8_t> start);

Bytes write_archive(const std::map<std::string, Bytes>& records);

// The bytes are untrusted: damage is a ValueError from the call that meets it. Any thread may call.
class Archive {
 public:
  // Fills the span from this offset, which has been checked against the size.
  using Reader = std::function<void(uint64_t offset, std::span<uint8_t> to)>;

  Archive(Reader reader, uint64_t size);
  static Archive of_file(const std::string& path);
  // The memory outlives the archive.
  static Archive of_memory(std::span<const uint8_t> bytes);
  static Archive owning(Bytes bytes);

  int version() const { return version_; }
  bool contains(std::string_view name) const { return locate(name).has_value(); }
  std::optional<Bytes> find(std::string_view name) const;
  // What follows `prefix` in each name that starts with it, in order.
  std::vector<std::string> names_after(std::string_view prefix) const;
  std::map<std::string, Bytes> records() const;

 private:
  struct Record {
    std::string name;
    uint64_t value_offset, value_bytes;
    uint32_t value_crc;
  };

  Bytes read(uint64_t offset, uint64_t count) const;
  Record record(uint64_t position) const;
  uint64_t lower_bound(std::string_view name) const;
  std::optional<Record> locate(std::string_view name) const;

  Reader reader_;
  uint64_t size_;
  int version_ = 0;
  uint64_t records_ = 0, data_offset_ = 0;
};

}  // namespace rocke::recipe
