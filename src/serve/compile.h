// The one part of this folder that needs the compiler, and that rocke::runtime leaves out.
#pragma once

#include "recipe/bytes.h"
#include "recipe/replay.h"

namespace rocke {

// An HSACO, or PTX text.
recipe::Bytes compile_replayed(const recipe::Kernel& kernel, const Target& target);
// comgr gets LLVM IR of that flavor, if one is named. The built-in compiler reads only its own.
recipe::Bytes compile_as_flavor(const recipe::Kernel& kernel, const Target& target,
                                std::string_view flavor);

}  // namespace rocke
