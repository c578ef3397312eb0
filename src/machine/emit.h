// A finished machine kernel, with its descriptor and metadata, as assembly or as an HSACO.
#pragma once

#include "machine/kernel.h"

namespace rocke::machine {

// Both need a kernel that run_passes has finished.
std::string emit_assembly(const Kernel& kernel);
// The same bytes as that assembly gives, without parsing its instructions.
std::vector<uint8_t> emit_code_object(const Kernel& kernel);

}  // namespace rocke::machine
