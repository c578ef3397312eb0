// LLVM IR text to a binary, with the LLVM and LLD that are linked in.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "target/target.h"

namespace rocke {

// Seconds spent in each stage, in order.
using Timings = std::vector<std::pair<std::string, double>>;

// An HSACO, or PTX text. What LLVM refuses is a CompileError.
std::vector<uint8_t> compile_llvm(const std::string& text, const Target& target,
                                  Timings* timings = nullptr);

// The assembly of what compile_llvm gives.
std::string compile_llvm_to_assembly(const std::string& text, const Target& target);

// Links one relocatable AMD object into an HSACO.
std::vector<uint8_t> link_code_object(std::span<const char> object);

std::string_view llvm_version();

}  // namespace rocke
