// How a planner knows that stored code takes the arguments and grid that it would launch it with.
#pragma once

#include <string>
#include <string_view>

namespace rocke::recipe {

struct Kernel;

// A hash of the kernel's finished IR. The passes put its ops in one order, so that every C++
// compiler's build of rocke gives the same stamp.
std::string stamp_of(Kernel kernel);

// A hash of the sources that kernels are built by, taken when rocke is built. Two engines with the
// same digest give every spec the same stamp.
std::string_view source_digest();

}  // namespace rocke::recipe
