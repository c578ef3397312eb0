// LLVM's spelling of types and constants.
#pragma once

#include <string>

#include "ir/type.h"

namespace rocke::emit {

// "<4 x float>", "ptr addrspace(3)"
std::string llvm_type(ir::Type type);

// As in an intrinsic's name: "v4f32", "p3"
std::string mangled(ir::Type type);

// Integers of the same total size: one up to 32 bits, else a vector of i32.
ir::Type as_bits(ir::Type type);

std::string llvm_constant(ir::Type type, int64_t bits);

// "declare ..." for the intrinsic that a line of IR calls.
std::string declaration_of(std::string_view call);

}  // namespace rocke::emit
