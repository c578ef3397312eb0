#include <map>
#include <mutex>

#include "support/error.h"
#include "toolchain/decoder.h"
#include "toolchain/instruction_table.h"

namespace rocke::mc {
namespace {

struct Words {
  std::mutex mutex;
  std::map<std::string, int32_t, std::less<>> ids;
  std::vector<std::string_view> texts;
};

Words& words() {
  static Words all;
  return all;
}

std::string range(std::string_view prefix, int64_t first, int count) {
  if (count == 1) return format("{}{}", prefix, first);
  return format("{}[{}:{}]", prefix, first, first + count - 1);
}

std::string register_name(const Operand& operand) {
  const int64_t first = operand.value;
  if (operand.file != File::Sgpr)
    return range(operand.file == File::Vgpr ? "v" : "a", first, operand.count);
  if (first < kNamedSgprs) return range("s", first, operand.count);
  if (first == isa::kM0) return "m0";
  if (first == isa::kNull) return "null";
  if (first >= isa::kTtmp && first < isa::kM0)
    return range("ttmp", first - isa::kTtmp, operand.count);
  const std::string pair = first < isa::kTtmp ? "vcc" : "exec";
  return operand.count == 2 ? pair : pair + (first % 2 == 0 ? "_lo" : "_hi");
}

}  // namespace

Operand Operand::word(std::string_view text) {
  Words& all = words();
  const std::scoped_lock lock(all.mutex);
  const auto [entry, added] = all.ids.emplace(text, all.texts.size());
  if (added) all.texts.push_back(entry->first);
  return {.kind = Kind::Word, .id = entry->second};
}

std::string to_string(const Operand& operand, std::string_view name) {
  std::string text(name);
  if (operand.kind == Operand::Kind::Word) {
    const std::scoped_lock lock(words().mutex);
    text = words().texts.at(operand.id);
  } else if (operand.kind == Operand::Kind::Physical) {
    text = register_name(operand);
  } else if (name.empty()) {
    text = format(operand.value > 0xffff ? "{:#x}" : "{}", operand.value);
  }
  if ((operand.flags & Operand::kSext) != 0) text = "sext(" + text + ")";
  if ((operand.flags & Operand::kAbs) != 0) text = "|" + text + "|";
  return (operand.flags & Operand::kNeg) != 0 ? "-" + text : text;
}

}  // namespace rocke::mc
