// Instructions by kind. It goes by their names, so it also knows those that the emulator lacks.
#pragma once

#include <string_view>

#include "toolchain/decoder.h"

namespace rocke::analysis {

// "mfma", "valu", "ds_read", ...: a field of rocke.analysis.IsaStats.
std::string_view kind_of(const isa::Instruction& instruction);

}  // namespace rocke::analysis
