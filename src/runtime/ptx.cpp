#include "runtime/ptx.h"

#include <algorithm>
#include <charconv>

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
    constexpr std::string_view kEnds = " \t\r\n(){}[],;/\"";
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

// The number that follows `mark`; 0 if there is none.
template <class Number>
Number number_after(std::string_view mark, std::string_view token) {
  Number number = 0;
  if (const size_t at = token.find(mark); at != std::string_view::npos)
    std::from_chars(token.data() + at + mark.size(), token.data() + token.size(), number);
  return number;
}

// PTX 7.n came with CUDA 11.n, 8.n with 12.n, and so on, except that CUDA 12.6 brought none.
int oldest_driver_for(std::string_view version) {
  const int major = number_after<uint8_t>("", version), minor = number_after<uint8_t>(".", version);
  return (major + 4) * 1000 + (minor + (major == 8 && minor > 5 ? 1 : 0)) * 10;
}

// Of a parameter that starts with `first`, such as `.param .align 64 .b8 map[128]`. It reads up to
// the comma or bracket that ends the declaration.
size_t read_parameter(std::string_view first, Tokens& tokens) {
  size_t bytes = 8, count = 1;  // a texture's or surface's type has no number
  for (std::string_view token = first; !token.empty() && token != "," && token != ")";
       token = tokens.next()) {
    for (const std::string_view type : {".b", ".s", ".u", ".f"})
      if (const auto bits = number_after<uint8_t>(type, token); bits > 0) bytes = bits / 8;
    if (token == "[") count = number_after<uint32_t>("", tokens.next());
  }
  return bytes * count;
}

PtxEntry read_entry(Tokens& tokens) {
  PtxEntry entry{std::string(tokens.next())};
  std::string_view token;
  while (!(token = tokens.next()).empty() && token != "{" && token != ";")
    if (token.starts_with(".param")) entry.parameter_bytes.push_back(read_parameter(token, tokens));
  for (int depth = token == "{" ? 1 : 0; depth > 0 && !(token = tokens.next()).empty();) {
    depth += static_cast<int>(token == "{") - static_cast<int>(token == "}");
    if (const int bytes = number_after<int>("rocke$lds$", token); bytes > 0)
      entry.lds_bytes = bytes;
    entry.starts_early |= token == "rocke_starts_early";
  }
  return entry;
}

}  // namespace

PtxModule read_ptx(std::string_view text) {
  Tokens tokens(text);
  if (tokens.next() != ".version")
    fail("a CUDA device loads PTX text, which starts with .version, but this is {}.",
         text.starts_with("\177ELF") ? "an ELF file. Compile with arch=\"sm_90a\"" : "not PTX");
  PtxModule module{std::string(tokens.next())};
  module.oldest_driver = oldest_driver_for(module.version);
  for (std::string_view token; !(token = tokens.next()).empty();) {
    if (token != ".entry") continue;
    PtxEntry entry = read_entry(tokens);
    // A declaration may come before the definition.
    std::erase_if(module.entries, [&](const PtxEntry& known) { return known.name == entry.name; });
    module.entries.push_back(std::move(entry));
  }
  return module;
}

}  // namespace rocke
