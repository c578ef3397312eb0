// AMD assembly text to an HSACO.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace rocke {

// Assembles exactly what is written: no wait and no s_nop is added. `text` is in LLVM's syntax, as
// clang and Triton print it. What the assembler refuses is a CompileError that gives the line.
std::vector<uint8_t> assemble(std::string_view text, std::string_view arch);

}  // namespace rocke
