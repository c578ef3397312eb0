// The one part of this folder that needs the compiler, and that rocke::runtime leaves out.
#pragma once

#include "recipe/bytes.h"
#include "recipe/replay.h"

namespace rocke {

// An HSACO, or PTX text.
recipe::Bytes compile_replayed(const recipe::Kernel& kernel, const Target& target);
// From LLVM IR of that flavor, or of the compiler's own if it is empty.
recipe::Bytes compile_as_flavor(const recipe::Kernel& kernel, const Target& target,
                                std::string_view flavor);

}  // namespace rocke
