// What products need of the pipeline whose windows they multiply.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// The loop of this call of pipeline() does more than multiply, so it must be built again with
// spaced turns.
[[noreturn]] void space_turns(Context& context, const Node* call);

// `site` is that of a window's reader.
void check_not_released(const Context& context, size_t site);

}  // namespace rocke::lang
