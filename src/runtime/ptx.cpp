#include "runtime/ptx.h"

#include <algorithm>

#include "support/error.h"

namespace rocke {
namespace {

// Splits PTX into words and single marks, leaving out comments and strings.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) {}

  // Empty at the end of the text.
  std::string_view next() {
    while (skip_blank()) {
    }
    constexpr std::string_view kEnds = " \t\r\n(){},;/\"";
    const size_t length = std::max<size_t>(1, rest_.find_first_of(kEnds));
    const std::string_view token = rest_.substr(0, length);
    rest_.remove_prefix(token.size());
    return token;
  }

 private:
  bool skip_blank() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\r\n")));
    return skip("//", "\n") || skip("/*", "*/") || skip("\"", "\"");
  }

  bool skip(std::string_view open, std::string_view close) {
    if (!rest_.starts_with(open)) return false;
    const size_t end = rest_.find(close, open.size());
    rest_.remove_prefix(end == std::string_view::npos ? rest_.size() : end + close.size());
    return true;
  }

  std::string_view rest_;
};

}  // namespace

std::vector<PtxEntry> read_ptx_entries(std::string_view text) {
  Tokens tokens(text);
  if (tokens.next() != ".version")
    fail("a CUDA device loads PTX text, which starts with .version, but this is {}.",
         text.starts_with("\177ELF") ? "an ELF file. Compile with arch=\"sm_90a\"" : "not PTX");
  std::vector<PtxEntry> entries;
  for (std::string_view token; !(token = tokens.next()).empty();) {
    if (token != ".entry") continue;
    PtxEntry entry{std::string(tokens.next())};
    while (!(token = tokens.next()).empty() && token != "{" && token != ";")
      entry.parameters += token.starts_with(".param") ? 1 : 0;
    if (std::ranges::count(entries, entry.name, &PtxEntry::name) == 0) entries.push_back(entry);
  }
  return entries;
}

}  // namespace rocke
