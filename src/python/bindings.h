// Each file of this folder binds one part of the engine into rocke._native.
#pragma once

#include <nanobind/nanobind.h>

#include "python/casters.h"
#include "support/fork.h"

namespace rocke::python {

// The two ways in which a binding hands over the GIL. Use these, and not nanobind's own.
//
// Python forks with the GIL held, so only a thread that has let go of it can be in the engine then.
// The fork waits for that thread, which must therefore not want the GIL until it has left.
//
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

namespace nb = nanobind;
using namespace nb::literals;

// A file registers its part with `const Part kNamePart(order, bind);`. Lower orders bind first,
// which matters only where one class derives from another or a default has a bound type.
struct Part {
  Part(int order, void (*bind)(nb::module_&)) noexcept;
};

// One of rocke's Python modules, imported by rocke._lazy.load if this is its first use.
nb::module_ load_module(const char* name);

}  // namespace rocke::python
