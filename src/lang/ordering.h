// Makes a workgroup's accesses take effect in program order, as if all its threads finished each
// statement before any began the next.
//
// A barrier goes between two accesses if one writes and two threads may meet at an element. It goes
// as far out as it can. Where it falls inside a loop or branch that only some threads take, that is
// rewritten so that all reach it.
#pragma once

#include "lang/accesses.h"

namespace rocke::lang {

struct Barriers {
  std::map<const ir::Op*, bool> before;  // with whether it orders global memory too
  std::set<const ir::Op*> lifted;        // the loops and branches to rewrite
};

bool is_team_barrier(const ir::Op& op);

// Notes in the inferences what only the accesses as a whole show. Whether that is anything new.
bool infer_from_accesses(Accesses& accesses, Context& context);

// What no barrier can order is a ValueError at the author's line.
Barriers plan_barriers(Accesses& accesses, const Context& context);

// Puts them in the kernel that they were planned for, and takes out its markers.
void place_barriers(ir::KernelDef& kernel, const Barriers& barriers, std::vector<Varies> variation,
                    const Context& context);

}  // namespace rocke::lang
