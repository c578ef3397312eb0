// AMD assembly text to an HSACO.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

// Triton brings a newer LLVM, whose assembly ours cannot read as it stands. For files of this
// folder only.
//
// The same program, line for line. A target line that names another GPU is a CompileError.
std::string in_our_dialect(std::string_view text, const std::string& arch);

// Takes the encoding of one line of that text, and makes it the encoding of the line as given.
void restore_encoding(std::string_view line, std::span<char> bytes);

// Assembles exactly what is written: no wait and no s_nop is added. `text` is in LLVM's syntax, as
// clang and Triton print it. What the assembler refuses is a CompileError that gives the line.
std::vector<uint8_t> assemble(std::string_view text, std::string_view arch);

}  // namespace rocke
