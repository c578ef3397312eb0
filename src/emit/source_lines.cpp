#include "emit/source_lines.h"

#include "support/format.h"
#include "support/text.h"

namespace rocke::emit {
namespace {

// A line table ends a name at a zero byte, and PTX has no escapes in its strings.
std::string file_node(std::string name, bool ptx) {
  for (char& c : name) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ' || (ptx && (byte > '~' || c == '"' || c == '\\'))) c = '?';
  }
  return format(R"(!DIFile(filename: {}, directory: ""))", escaped(name));
}

}  // namespace

std::string SourceLines::suffix(ir::Location location) {
  if (location.line == 0) return "";
  const std::string& name = kernel_.files[location.file];
  const auto [entry, added] = numbers_.try_emplace({name, location.line}, numbers_.size() + 4);
  if (added) {
    const std::string file = file_node(name, ptx_);
    if (first_file_.empty()) first_file_ = file;
    nodes_ += format(
        "!{} = !DILocation(line: {}, scope: !DILexicalBlockFile(scope: !3, file: {}, "
        "discriminator: 0))\n",
        entry->second, location.line, file);
  }
  return format(", !dbg !{}", entry->second);
}

std::string SourceLines::metadata() const {
  if (empty()) return "";
  // Anything more than directives marks PTX as a debug build, which ptxas does not optimise.
  return format(
      "!llvm.dbg.cu = !{{!2}}\n"
      "!1 = !{{i32 2, !\"Debug Info Version\", i32 3}}\n"
      "!2 = distinct !DICompileUnit(language: DW_LANG_Python, file: {0}, isOptimized: true, "
      "emissionKind: {1})\n"
      "!3 = distinct !DISubprogram(name: \"{2}\", file: {0}, type: !DISubroutineType(types: "
      "!{{}}), "
      "spFlags: DISPFlagDefinition, unit: !2)\n{3}",
      first_file_, ptx_ ? "DebugDirectivesOnly" : "LineTablesOnly", ir::symbol_name(kernel_.name),
      nodes_);
}

}  // namespace rocke::emit
