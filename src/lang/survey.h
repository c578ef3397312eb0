// Chooses what the author left open: the number of waves, and which loads are staged and how.
//
// A kernel's first run is a survey. It has four waves, loads where the program loads, and builds no
// products. The plan that is made from it is a guess: if a run with it fails, the next has a plan
// of less effort, down to the program as it is written.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// Whether the program names threads, waves or layouts, and so may count on having four waves.
bool names_threads(const Program& program);

// The inferences to go on from, the most ambitious last. There are none if the run needs no plan.
std::vector<Inferences> plans_from_survey(const Context& context);

}  // namespace rocke::lang
