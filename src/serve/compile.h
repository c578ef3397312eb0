// The one part of this folder that needs the compiler, and that rocke::runtime leaves out.
#pragma once

#include "recipe/bytes.h"
#include "recipe/replay.h"

namespace rocke {

// An HSACO, or PTX text.
recipe::Bytes compile_replayed(const recipe::Kernel& kernel, const Target& target);

}  // namespace rocke
