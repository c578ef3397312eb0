// The metadata from which LLVM writes a line table: DWARF in a code object, .loc in PTX.
#pragma once

#include <map>
#include <string>

#include "ir/kernel.h"

namespace rocke::emit {

class SourceLines {
 public:
  SourceLines(const ir::KernelDef& kernel, bool ptx) : kernel_(kernel), ptx_(ptx) {}

  // What follows an instruction from this line: ", !dbg !7", or nothing.
  std::string suffix(ir::Location location);

  bool empty() const { return numbers_.empty(); }
  // Nodes !1 and up: the module flag, the unit, the kernel (!3), then the lines in order of use.
  std::string metadata() const;

 private:
  const ir::KernelDef& kernel_;
  bool ptx_;
  std::map<std::pair<std::string_view, uint32_t>, size_t> numbers_;
  std::string first_file_;
  std::string nodes_;
};

}  // namespace rocke::emit
