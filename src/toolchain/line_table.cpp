#include "toolchain/line_table.h"

#include <llvm/DebugInfo/DWARF/DWARFContext.h>
#include <llvm/Object/ObjectFile.h>

#include "support/format.h"

namespace rocke {

std::string source_line(std::span<const uint8_t> code_object, uint64_t address) {
  const llvm::StringRef bytes(reinterpret_cast<const char*>(code_object.data()),
                              code_object.size());
  auto object = llvm::object::ObjectFile::createELFObjectFile({bytes, "code object"});
  if (!object) {
    llvm::consumeError(object.takeError());
    return "";
  }
  const auto ignore = [](llvm::Error error) { llvm::consumeError(std::move(error)); };
  const auto dwarf = llvm::DWARFContext::create(
      **object, llvm::DWARFContext::ProcessDebugRelocations::Ignore, nullptr, "", ignore, ignore);
  const auto line = dwarf->getLineInfoForAddress(
      {address, llvm::object::SectionedAddress::UndefSection},
      {llvm::DILineInfoSpecifier::FileLineInfoKind::AbsoluteFilePath, llvm::DINameKind::None});
  return line && line->Line != 0 ? format("{}:{}", line->FileName, line->Line) : "";
}

}  // namespace rocke
