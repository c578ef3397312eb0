// The two ways in which a binding hands over the GIL. Use these, and not nanobind's own.
//
// Python forks with the GIL held, so only a thread that has let go of it can be in the engine then.
// The fork waits for that thread, which must therefore not want the GIL until it has left.
#pragma once

#include <nanobind/nanobind.h>

#include "support/fork.h"

namespace rocke::python {

// For a call into the engine.
struct ReleasedGil {
  nanobind::gil_scoped_release release;
  DelayFork delay;
};
using WithoutGil = nanobind::call_guard<ReleasedGil>;

// For a call from the engine back into Python.
struct AcquiredGil {
  AllowFork allow;
  nanobind::gil_scoped_acquire acquire;
};

}  // namespace rocke::python
