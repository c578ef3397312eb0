#include "recipe/bundle.h"

#include <gtest/gtest.h>

#include "recipe/document.h"

namespace rocke::recipe {
namespace {

TEST(Bundle, FindsOneOfTenThousandWithoutReadingTheOthers) {
  const Bytes wanted = to_cbor({.name = "wanted", .text = "its text"});
  std::map<std::string, Bytes> records;
  for (int i = 0; i < 10'000; ++i)  // no other entry would parse
    records[record::entry(format("kernel {}", i), "")] = i == 7321 ? wanted : Bytes(100, 0xFF);
  const Bytes file = write_archive(records);

  size_t bytes_read = 0;
  const auto reader = [&](uint64_t offset, std::span<uint8_t> to) {
    bytes_read += to.size();
    std::copy_n(&file.at(offset), to.size(), to.begin());
  };
  const Bundle bundle(Archive(reader, file.size()));
  EXPECT_LT(bytes_read, 64);
  EXPECT_EQ(bundle.recipe("kernel 7321", "").text, "its text");
  EXPECT_LT(bytes_read, 2000);
  EXPECT_THROW(bundle.recipe("kernel 7322", ""), ValueError);
  EXPECT_THROW(bundle.recipe("kernel 10000", ""), NotInBundle);
}

TEST(Bundle, NoticesEveryChangedByte) {
  const std::map<std::string, Bytes> records = {{"a", {1, 2}}, {"b", {}}, {"cc", {3}}};
  const Bytes file = write_archive(records);
  const auto read_all = [&](const Bytes& bytes) {
    const Archive archive = Archive::of_memory(bytes);
    for (const auto& [name, value] : records) EXPECT_EQ(archive.find(name), value);
  };
  read_all(file);
  for (size_t at = 0; at < file.size(); ++at) {
    Bytes damaged = file;
    damaged[at] ^= 1 << at % 8;
    EXPECT_THROW(read_all(damaged), ValueError) << at;
    EXPECT_THROW(read_all({file.data(), file.data() + at}), ValueError) << at;
  }
}

}  // namespace
}  // namespace rocke::recipe
