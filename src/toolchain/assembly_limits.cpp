#include "toolchain/assembly_limits.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/MC/MCParser/AsmLexer.h>
#include <llvm/MC/MCSection.h>
#include <llvm/MC/MCStreamer.h>
#include <llvm/Support/MathExtras.h>
#include <llvm/Support/SourceMgr.h>

#include <filesystem>
#include <string>
#include <vector>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

constexpr uint64_t kMaxRepeats = 1 << 22;
constexpr uint64_t kMaxIncludes = 1 << 10;

// A second name that the parser knows a directive by, and that has no handler of ours. It is part
// of the first name, so that it has a place in the source for errors to point at.
llvm::StringRef alias_of(llvm::StringRef directive) {
  return directive.take_front(directive.starts_with_insensitive(".inc") ? 5 : 3);
}

// The parser knows its own directives in any case, but finds a handler by the exact spelling.
std::vector<std::string> spellings_of(std::string directive) {
  std::vector<std::string> all{std::move(directive)};
  for (size_t i = 0; i < all[0].size(); ++i) {
    if (!llvm::isAlpha(all[0][i])) continue;
    for (size_t n = all.size(); n-- > 0;) {
      all.push_back(all[n]);
      all.back()[i] = llvm::toUpper(all[0][i]);
    }
  }
  return all;
}

// Zero if it depends on the layout.
uint64_t known_count(const llvm::MCExpr& expression, const llvm::MCAssembler& assembler) {
  int64_t count = 0;
  return expression.evaluateAsAbsolute(count, assembler) && count > 0 ? count : 0;
}

}  // namespace

const char* find_unclosed(std::string_view text, const llvm::MCAsmInfo& syntax) {
  llvm::AsmLexer lexer(syntax);
  lexer.setBuffer(text);
  while (lexer.Lex().isNot(llvm::AsmToken::Eof))
    if (lexer.is(llvm::AsmToken::Error) && lexer.getTok().getString().end() >= text.end() &&
        lexer.getErr().starts_with("unterminated"))
      return lexer.getErrLoc().getPointer();
  return nullptr;
}

ExpansionLimits::ExpansionLimits(llvm::MCAsmParser& parser) {
  MCAsmParserExtension::Initialize(parser);
  const auto handle = [&](std::string directive, llvm::MCAsmParser::DirectiveHandler handler) {
    for (const std::string& spelling : spellings_of(std::move(directive)))
      parser.addDirectiveHandler(spelling, {this, handler});
  };
  const auto watch = [&](const char* directive, llvm::MCAsmParser::DirectiveHandler handler) {
    parser.addAliasForDirective(alias_of(directive), directive);
    handle(directive, handler);
  };
  for (const char* directive : {".rep", ".rept", ".fill"})
    watch(directive, HandleDirective<ExpansionLimits, &ExpansionLimits::repeat>);
  for (const char* directive : {".include", ".incbin"})
    watch(directive, HandleDirective<ExpansionLimits, &ExpansionLimits::include>);
  for (const char* stem : {".ds", ".dcb"})
    for (const char* size : {"", ".b", ".w", ".l", ".s", ".d", ".p", ".x"})
      handle(std::string(stem) + size, HandleDirective<ExpansionLimits, &ExpansionLimits::refuse>);
}

void ExpansionLimits::read_again(llvm::StringRef directive, llvm::SMLoc at) {
  const llvm::SourceMgr& sources = getSourceManager();
  getLexer().setBuffer(sources.getMemoryBuffer(sources.FindBufferContainingLoc(at))->getBuffer(),
                       directive.end());
  getLexer().Lex();
  getLexer().UnLex({llvm::AsmToken::Identifier, alias_of(directive)});
}

bool ExpansionLimits::repeat(llvm::StringRef directive, llvm::SMLoc at) {
  const llvm::MCExpr* count = nullptr;
  if (getParser().parseExpression(count)) return true;
  repeats_ = llvm::SaturatingAdd(repeats_, known_count(*count, *getStreamer().getAssemblerPtr()));
  if (repeats_ > kMaxRepeats)
    return Error(at, format("the counts of .rept and .fill add up to more than {}", kMaxRepeats));
  read_again(directive, at);
  return false;
}

bool ExpansionLimits::include(llvm::StringRef directive, llvm::SMLoc at) {
  std::string path;
  if (getParser().parseEscapedString(path)) return true;
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error) return Error(at, format("cannot read {}: {}", in_quotes(path), error.message()));
  included_bytes_ += size;
  if (++files_ > kMaxIncludes || included_bytes_ > kMaxAssemblyBytes)
    return Error(at, format("at most {} files and {} MiB can be included", kMaxIncludes,
                            kMaxAssemblyBytes >> 20));
  read_again(directive, at);
  return false;
}

bool ExpansionLimits::refuse(llvm::StringRef directive, llvm::SMLoc at) {
  return Error(at, format("{} is not supported: use .fill or .space", directive.str()));
}

void check_sections(const llvm::MCAssembler& assembler) {
  uint64_t total = 0;
  for (const llvm::MCSection& section : assembler) {
    total += section.getAlign().value();
    uint64_t offset = 0;
    for (const llvm::MCFragment& fragment : section) {
      offset += fragment.getFixedSize();
      if (const auto* fill = llvm::dyn_cast<llvm::MCFillFragment>(&fragment))
        offset = llvm::SaturatingMultiplyAdd<uint64_t>(known_count(fill->getNumValues(), assembler),
                                                       fill->getValueSize(), offset);
      if (const auto* origin = llvm::dyn_cast<llvm::MCOrgFragment>(&fragment))
        offset = std::max(offset, known_count(origin->getOffset(), assembler));
      if (llvm::SaturatingAdd(total, offset) > kMaxAssemblyBytes)
        fail<CompileError>("cannot assemble: with their padding, the sections take over {} MiB.",
                           kMaxAssemblyBytes >> 20);
      if (fragment.getKind() != llvm::MCFragment::FT_Align) continue;
      const uint64_t aligned = llvm::alignTo(offset, fragment.getAlignment());
      // LLVM would never return.
      if (fragment.hasAlignEmitNops() && (aligned - offset) % 4 != 0)
        fail<CompileError>(
            "cannot assemble: data in a code section ends in the middle of a word, so s_nop cannot "
            "pad it. Follow it with \".p2align 2, 0\", or move it to .rodata.");
      offset = aligned;
    }
    total += offset;
  }
}

}  // namespace rocke
