// Each file of this folder binds one part of the engine into rocke._native.
#pragma once

#include "python/casters.h"
#include "python/gil.h"

namespace rocke::python {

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
