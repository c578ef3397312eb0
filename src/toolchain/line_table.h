// Source lines from a code object's DWARF.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace rocke {

// "file:line" of the instruction at `address`. Empty where the debug information is absent, damaged
// or has no line for it.
std::string source_line(std::span<const uint8_t> code_object, uint64_t address);

}  // namespace rocke
