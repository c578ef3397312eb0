#include "recipe/archive.h"

#include <algorithm>
#include <memory>

#include "recipe/document.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace rocke::recipe {
namespace {

// A map of four; 0x60 + n heads a text of n bytes, and 0x5B a byte string with an 8-byte length.
constexpr std::string_view kMagic =
    "\xA4\x66"
    "format"
    "\x6C"
    "rocke.bundle"
    "\x67"
    "version";
constexpr std::string_view kIndexHead =
    "\x65"
    "index"
    "\x5B";
constexpr std::string_view kDataHead =
    "\x64"
    "data"
    "\x5B";
constexpr size_t kIndexOffset = kMagic.size() + 1 + kIndexHead.size() + 8;
constexpr size_t kRecordBytes = 24;

// It covers the record's place too, so that records cannot be swapped or repeated unnoticed.
uint32_t record_crc(uint64_t position, std::span<const uint8_t> fields, std::string_view name) {
  return crc32(as_bytes(name), crc32(fields, static_cast<uint32_t>(position)));
}

[[noreturn]] void damaged(std::string_view how) { fail("the bundle is damaged: {}.", how); }

}  // namespace

bool looks_like_bundle(std::span<const uint8_t> start) {
  return as_text(start).starts_with(kMagic);
}

Bytes write_archive(const std::map<std::string, Bytes>& records) {
  if (records.size() > kMaxRecords)
    fail("the bundle would have {} records; the limit is {}.", records.size(), kMaxRecords);
  Bytes file;
  append(file, as_bytes(kMagic));
  file.push_back(kBundleVersion);
  append(file, as_bytes(kIndexHead));
  append_number(file, records.size() * kRecordBytes, 8);
  uint64_t offset = 0;
  uint64_t position = 0;
  for (const auto& [name, value] : records) {
    if (name.size() > kMaxRecordNameBytes || value.size() > kMaxRecordBytes)
      fail("{} is too large for a bundle, where a record has at most {} bytes.", in_quotes(name),
           kMaxRecordBytes);
    append_number(file, offset, 8);
    append_number(file, name.size(), 4);
    append_number(file, value.size(), 4);
    append_number(file, crc32(value), 4);
    append_number(file, record_crc(position++, std::span(file).last(kRecordBytes - 4), name), 4);
    offset += name.size() + value.size();
  }
  append(file, as_bytes(kDataHead));
  append_number(file, offset, 8);
  for (const auto& [name, value] : records) {
    append(file, as_bytes(name));
    append(file, value);
  }
  return file;
}

Archive::Archive(Reader reader, uint64_t size) : reader_(std::move(reader)), size_(size) {
  if (!looks_like_bundle(read(0, std::min<uint64_t>(size, kMagic.size()))))
    fail(
        "this is not a rocke bundle. rocke-bundle makes one; files of AMD's rocKE cannot be read.");
  version_ = read(kMagic.size(), 1)[0];
  check_format_version(version_, kBundleVersion);
  const auto length_after = [&](uint64_t offset, std::string_view head) {
    const Bytes bytes = read(offset, head.size() + 8);
    if (!as_text(bytes).starts_with(head)) damaged("its header is broken");
    return read_number(std::span(bytes).last(8));
  };
  const uint64_t index_bytes = length_after(kMagic.size() + 1, kIndexHead);
  records_ = index_bytes / kRecordBytes;
  if (index_bytes % kRecordBytes != 0 || records_ > kMaxRecords)
    damaged("its index has an impossible size");
  const uint64_t data_bytes = length_after(kIndexOffset + index_bytes, kDataHead);
  data_offset_ = kIndexOffset + index_bytes + kDataHead.size() + 8;
  if (data_bytes != size - data_offset_)
    damaged(data_bytes > size - data_offset_ ? "it is cut short" : "bytes follow its end");
}

Archive Archive::of_memory(std::span<const uint8_t> bytes) {
  return {[bytes](uint64_t offset, std::span<uint8_t> to) {
            std::ranges::copy(bytes.subspan(offset, to.size()), to.begin());
          },
          bytes.size()};
}

Archive Archive::owning(Bytes bytes) {
  const auto held = std::make_shared<const Bytes>(std::move(bytes));
  return {[held, reader = of_memory(*held).reader_](uint64_t offset, std::span<uint8_t> to) {
            reader(offset, to);
          },
          held->size()};
}

// The file is read and not mapped, so one that shrinks while it is open is an error and no signal.
Archive Archive::of_file(const std::string& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const auto reader = [file](uint64_t offset, std::span<uint8_t> to) {
    if (!file->read(offset, to)) damaged("it was cut short while it was open");
  };
  return {reader, file->size()};
}

Bytes Archive::read(uint64_t offset, uint64_t count) const {
  if (offset > size_ || count > size_ - offset) damaged("it is cut short");
  Bytes bytes(count);
  if (count > 0) reader_(offset, bytes);
  return bytes;
}

Archive::Record Archive::record(uint64_t position) const {
  const Bytes bytes = read(kIndexOffset + position * kRecordBytes, kRecordBytes);
  const auto field = [&](size_t at, size_t width) {
    return read_number(std::span(bytes).subspan(at, width));
  };
  const uint64_t offset = field(0, 8);
  const uint64_t name_bytes = field(8, 4);
  const uint64_t value_bytes = field(12, 4);
  if (offset > size_ || name_bytes > kMaxRecordNameBytes || value_bytes > kMaxRecordBytes)
    damaged("a record of its index is out of range");
  std::string name(as_text(read(data_offset_ + offset, name_bytes)));
  if (record_crc(position, std::span(bytes).first(20), name) != field(20, 4))
    damaged("a record of its index fails its checksum");
  return {std::move(name), data_offset_ + offset + name_bytes, value_bytes,
          static_cast<uint32_t>(field(16, 4))};
}

uint64_t Archive::lower_bound(std::string_view name) const {
  uint64_t low = 0;
  for (uint64_t high = records_; low < high;) {
    const uint64_t middle = low + (high - low) / 2;
    if (record(middle).name < name)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

std::optional<Archive::Record> Archive::locate(std::string_view name) const {
  const uint64_t position = lower_bound(name);
  if (position == records_) return std::nullopt;
  Record found = record(position);
  if (found.name != name) return std::nullopt;
  return found;
}

std::optional<Bytes> Archive::find(std::string_view name) const {
  const std::optional<Record> found = locate(name);
  if (!found) return std::nullopt;
  Bytes value = read(found->value_offset, found->value_bytes);
  if (crc32(value) != found->value_crc) damaged(format("{} fails its checksum", in_quotes(name)));
  return value;
}

std::vector<std::string> Archive::names_after(std::string_view prefix) const {
  std::vector<std::string> names;
  uint64_t end = 0;
  for (uint64_t position = lower_bound(prefix); position < records_; ++position) {
    const Record each = record(position);
    if (!each.name.starts_with(prefix)) break;
    // Records that shared their bytes could make a small file list gigabytes.
    if (each.value_offset - each.name.size() < end) damaged("its records overlap");
    end = each.value_offset + each.value_bytes;
    names.push_back(each.name.substr(prefix.size()));
  }
  return names;
}

std::map<std::string, Bytes> Archive::records() const {
  std::map<std::string, Bytes> all;
  for (const std::string& name : names_after("")) {
    const std::optional<Bytes> value = find(name);
    if (!value) damaged("its index is out of order");
    all[name] = *value;
  }
  return all;
}

}  // namespace rocke::recipe
