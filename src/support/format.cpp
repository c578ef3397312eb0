// The one place where fmt's formatting code is compiled. Other files need only its small header,
// and no binary depends on libfmt.so.
#define FMT_HEADER_ONLY
#include <fmt/format.h>

#include <string>

namespace rocke::detail {

std::string vformat(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

}  // namespace rocke::detail
