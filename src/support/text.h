// Small helpers for text that users typed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rocke {

// ASCII lower case, without surrounding white space.
std::string normalized(std::string_view text);

// `text` in double quotes, with quotes, backslashes and bytes outside printable ASCII as \XX.
// LLVM IR and rocke's own text form both read this spelling.
std::string escaped(std::string_view text);

// `text` in double quotes for a message: control characters escaped, and cut if very long.
std::string in_quotes(std::string_view text);

// The pieces between separators; at least one. They point into `text`.
std::vector<std::string_view> split(std::string_view text, std::string_view separator);

// Whether `text` matches [A-Za-z_][A-Za-z0-9_]*.
bool is_identifier(std::string_view text);

// Any bytes as one word: spaces, percent signs and all that is not printable ASCII become %XX.
std::string percent_escaped(std::string_view text);
std::string percent_unescaped(std::string_view word);

// Any bytes, such as a file's name, as one line of valid UTF-8. Control characters, and bytes that
// are not UTF-8, become \xNN.
std::string printable(std::string_view text);

}  // namespace rocke
