// `assert`. One on constants is checked while building, and any other by the emulator.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

void execute_assert(Context& context, const Node& statement);

}  // namespace rocke::lang
