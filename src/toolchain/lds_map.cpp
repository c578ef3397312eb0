// After its mark the map is all numbers, since the assembler's .ident reads no escapes.
#include "toolchain/lds_map.h"

#include <algorithm>
#include <sstream>

#include "support/format.h"

namespace rocke {
namespace {

constexpr std::string_view kLdsMapMark = "rocke LDS map 1: ";

}  // namespace

std::string to_comment(const LdsMap& map) {
  std::string text = format("{}{}", kLdsMapMark, map.arrays.size());
  for (const LdsArray& array : map.arrays) {
    text += format(" {} {}", array.start, array.bytes);
    for (const unsigned char c : array.name) text += format(" {:d}", c);
    text += " -1";
  }
  for (const LdsMap::Entry& entry : map.entries)
    text += format(" {} {} {:d}", entry.first, entry.second, entry.widened);
  return text;
}

LdsMap read_lds_map(std::span<const uint8_t> code_object) {
  std::string_view file(reinterpret_cast<const char*>(code_object.data()), code_object.size());
  const size_t mark = file.find(kLdsMapMark);
  if (mark == std::string_view::npos) return {};
  file.remove_prefix(mark + kLdsMapMark.size());
  std::istringstream text(std::string(file.substr(0, file.find('\0'))));
  LdsMap map;
  int count = 0;
  for (text >> count; std::ssize(map.arrays) < count;) {
    LdsArray& array = map.arrays.emplace_back();
    if (!(text >> array.start >> array.bytes)) return {};
    for (int c = 0; text >> c && c >= 0;) array.name += static_cast<char>(c);
  }
  for (LdsMap::Entry entry; text >> entry.first >> entry.second >> entry.widened;) {
    if (std::max(entry.first, entry.second) >= count) return {};
    map.entries.push_back(entry);
  }
  return map;
}

}  // namespace rocke
