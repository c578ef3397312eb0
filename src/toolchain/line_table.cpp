// Reads .debug_line, versions 2 to 5. LLVM's own reader can crash on a damaged file.
#include "toolchain/line_table.h"

#include <string_view>
#include <vector>

#include "support/format.h"

namespace rocke {
namespace {

struct Unreadable {};

class Reader {
 public:
  explicit Reader(std::span<const uint8_t> bytes = {}) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }
  Reader from(uint64_t offset) const {
    if (offset > bytes_.size()) throw Unreadable{};
    return Reader(bytes_.subspan(offset));
  }
  Reader take(uint64_t count) {
    const auto all = bytes_;
    *this = from(count);
    return Reader(all.first(count));
  }
  uint64_t fixed(int count) {
    const auto bytes = take(count).bytes_;
    uint64_t value = 0;
    while (count-- > 0) value = value << 8 | bytes[count];
    return value;
  }
  uint64_t leb128(bool is_signed = false) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = fixed(1);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return is_signed && (byte & 0x40) ? value | ~0ULL << shift << 7 : value;
    }
    throw Unreadable{};
  }
  std::string text() {
    std::string found;
    while (const auto c = static_cast<char>(fixed(1))) found += c;
    return found;
  }

 private:
  std::span<const uint8_t> bytes_;
};

Reader section(const Reader& file, std::string_view name) {
  const uint64_t table = file.from(40).fixed(8), count = file.from(60).fixed(2);
  const auto header = [&](uint64_t index) { return file.from(table).from(64 * index); };
  const auto contents = [&](uint64_t index) {
    return file.from(header(index).from(24).fixed(8)).take(header(index).from(32).fixed(8));
  };
  const Reader names = contents(file.from(62).fixed(2));
  for (uint64_t i = 0; i < count; ++i)
    if (names.from(header(i).fixed(4)).text() == name) return contents(i);
  throw Unreadable{};
}

struct Path {
  std::string name;
  uint64_t folder = 0;
};

// Version 5 says what fields its folders and files have, and in what form.
std::vector<Path> described_paths(Reader& in, const Reader& file) {
  constexpr uint64_t kName = 1, kFolder = 2;
  enum Form : uint8_t { Data2 = 5, String = 8, Data1 = 11, Udata = 15, Data16 = 30, LineStrp = 31 };
  std::vector<std::pair<uint64_t, uint64_t>> fields(in.fixed(1));
  for (auto& [content, form] : fields) {
    content = in.leb128();
    form = in.leb128();
  }
  const uint64_t count = in.leb128();
  if (count > 0 && fields.empty()) throw Unreadable{};
  std::vector<Path> paths;
  while (paths.size() < count) {
    Path& path = paths.emplace_back();
    for (const auto& [content, form] : fields) {
      Path value;
      switch (form) {
        case String: value.name = in.text(); break;
        case LineStrp:
          value.name = section(file, ".debug_line_str").from(in.fixed(4)).text();
          break;
        case Data1: value.folder = in.fixed(1); break;
        case Data2: value.folder = in.fixed(2); break;
        case Udata: value.folder = in.leb128(); break;
        case Data16: in.take(16); break;
        default: throw Unreadable{};
      }
      if (content == kName) path.name = value.name;
      if (content == kFolder) path.folder = value.folder;
    }
  }
  return paths;
}

// Earlier versions count from 1, and follow a file's name with its folder, time and size.
std::vector<Path> listed_paths(Reader& in, bool files) {
  std::vector<Path> paths(1);
  for (std::string name = in.text(); !name.empty(); name = in.text()) {
    paths.push_back({name, files ? in.leb128() : 0});
    for (int i = 0; files && i < 2; ++i) in.leb128();
  }
  return paths;
}

struct Row {
  uint64_t address = 0, file = 1, line = 1;
};

class Unit {
 public:
  Unit(Reader in, const Reader& file) {
    const uint64_t version = in.fixed(2);
    if (version < 2 || version > 5) throw Unreadable{};
    if (version == 5) in.take(2);
    Reader header = in.take(in.fixed(4));
    program_ = in;
    step_ = header.fixed(1);
    header.take(version >= 4 ? 2 : 1);
    line_base_ = static_cast<int8_t>(header.fixed(1));
    line_range_ = header.fixed(1);
    first_special_ = header.fixed(1);
    if (line_range_ == 0) throw Unreadable{};
    operand_counts_ = header.take(first_special_ - 1);
    folders_ = version == 5 ? described_paths(header, file) : listed_paths(header, false);
    files_ = version == 5 ? described_paths(header, file) : listed_paths(header, true);
  }

  std::string find(uint64_t address) {
    Row before{.address = ~0ULL};
    for (Row row; !program_.empty();) {
      const Effect effect = advance(row);
      if (effect == Effect::None) continue;
      if (before.address <= address && address < row.address) return spell(before);
      before = effect == Effect::End ? Row{.address = ~0ULL} : row;
      if (effect == Effect::End) row = {};
    }
    return "";
  }

 private:
  enum class Effect : uint8_t { None, Row, End };

  Effect advance(Row& row) {
    enum Opcode : uint8_t { Extended, Copy, AddPc, AddLine, SetFile, ConstAddPc = 8, FixedAddPc };
    constexpr uint64_t kEndSequence = 1, kSetAddress = 2;
    const uint64_t opcode = program_.fixed(1);
    if (opcode >= first_special_) {
      row.address += (opcode - first_special_) / line_range_ * step_;
      row.line += (opcode - first_special_) % line_range_ + line_base_;
      return Effect::Row;
    }
    switch (opcode) {
      case Extended: {
        Reader operands = program_.take(program_.leb128());
        const uint64_t extended = operands.fixed(1);
        if (extended == kSetAddress) row.address = operands.fixed(8);
        return extended == kEndSequence ? Effect::End : Effect::None;
      }
      case Copy: return Effect::Row;
      case AddPc: row.address += program_.leb128() * step_; break;
      case AddLine: row.line += program_.leb128(true); break;
      case SetFile: row.file = program_.leb128(); break;
      case ConstAddPc: row.address += (255 - first_special_) / line_range_ * step_; break;
      case FixedAddPc: row.address += program_.fixed(2); break;
      default:
        for (uint64_t i = operand_counts_.from(opcode - 1).fixed(1); i > 0; --i) program_.leb128();
    }
    return Effect::None;
  }

  std::string spell(const Row& row) const {
    if (row.line == 0 || row.file >= files_.size()) return "";
    const Path& path = files_[row.file];
    const bool relative = !path.name.starts_with('/') && path.folder < folders_.size();
    const std::string folder = relative ? folders_[path.folder].name : "";
    return format("{}{}{}:{}", folder, folder.empty() ? "" : "/", path.name, row.line);
  }

  Reader program_, operand_counts_;
  uint64_t step_ = 0, line_range_ = 0, first_special_ = 0;
  int64_t line_base_ = 0;
  std::vector<Path> folders_, files_;
};

}  // namespace

std::string source_line(std::span<const uint8_t> code_object, uint64_t address) try {
  const Reader file(code_object);
  for (Reader units = section(file, ".debug_line"); !units.empty();) {
    std::string line = Unit(units.take(units.fixed(4)), file).find(address);
    if (!line.empty()) return line;
  }
  return "";
} catch (const Unreadable&) {
  return "";
}

}  // namespace rocke
