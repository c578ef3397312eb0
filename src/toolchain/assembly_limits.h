// What LLVM's assembler would hang on, or run out of memory for. For files of this folder only.
#pragma once

#include <llvm/MC/MCAssembler.h>
#include <llvm/MC/MCParser/MCAsmParser.h>
#include <llvm/MC/MCParser/MCAsmParserExtension.h>

#include <cstdint>
#include <string_view>

// The library exports nothing that names a type of LLVM's.
#pragma GCC visibility push(hidden)

namespace rocke {

// Of the text, of what it includes, and of the code object.
inline constexpr uint64_t kMaxAssemblyBytes = uint64_t{256} << 20;

// Where a string or comment starts that runs to the end of `text`, or null. LLVM's parser can skip
// forever after one. A zero byte must follow the text.
const char* find_unclosed(std::string_view text, const llvm::MCAsmInfo& syntax);

// Checks each directive that repeats or includes something, before the parser carries it out.
class ExpansionLimits : public llvm::MCAsmParserExtension {
 public:
  explicit ExpansionLimits(llvm::MCAsmParser& parser);

 private:
  bool repeat(llvm::StringRef directive, llvm::SMLoc at);
  bool include(llvm::StringRef directive, llvm::SMLoc at);
  bool refuse(llvm::StringRef directive, llvm::SMLoc at);
  void read_again(llvm::StringRef directive, llvm::SMLoc at);

  uint64_t repeats_ = 0, files_ = 0, included_bytes_ = 0;
};

// Refuses sections that are too large, or that s_nop cannot pad.
void check_sections(const llvm::MCAssembler& assembler);

}  // namespace rocke

#pragma GCC visibility pop
