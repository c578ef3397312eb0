// Errors. A message names the user's object, what was given, what is allowed and the way out.
#pragma once

#include <cstdint>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/format.h"

namespace rocke {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A value that the caller gave is not allowed. Python sees ValueError.
class ValueError : public Error {
 public:
  using Error::Error;
};

// A type that the caller gave is not allowed. Python sees TypeError.
class TypeError : public Error {
 public:
  using Error::Error;
};

// A driver or GPU is missing, unusable or reported a failure. Python sees rocke.DeviceError.
class DeviceError : public Error {
 public:
  using Error::Error;
};

// The compiler, assembler or linker refused its input. Python sees rocke.CompileError.
class CompileError : public Error {
 public:
  using Error::Error;
};

// A fault in rocke itself.
class InternalError : public Error {
 public:
  using Error::Error;
};

template <class E = ValueError, class... Args>
[[noreturn]] void fail(std::string_view pattern, const Args&... args) {
  throw E(rocke::format(pattern, args...));
}

[[noreturn]] void internal_error(std::string_view what,
                                 std::source_location where = std::source_location::current());

// States an invariant of rocke's own. It throws: nothing in the library aborts the process.
inline void ensure(bool holds, std::string_view what,
                   std::source_location where = std::source_location::current()) {
  if (!holds) internal_error(what, where);
}

}  // namespace rocke
