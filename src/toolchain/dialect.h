// Triton brings a newer LLVM, whose assembly ours cannot read as it stands. For files of this
// folder only.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace rocke {

// The same program, line for line. A target line that names another GPU is a CompileError.
std::string in_our_dialect(std::string_view text, const std::string& arch);

// Takes the encoding of one line of that text, and makes it the encoding of the line as given.
void restore_encoding(std::string_view line, std::span<char> bytes);

}  // namespace rocke
