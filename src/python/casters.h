// How values cross between Python and the engine. Every binding must see the same casters, so no
// other file includes nanobind's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "target/target.h"

namespace nanobind::detail {

// A parameter that Python passes as a Source, such as a name. `convert` runs only once the overload
// is chosen, so that what it throws reaches the caller. For that reason it cannot be in a
// container.
template <class Source, auto convert>
struct Converted : make_caster<Source> {
  using Result = decltype(convert(std::declval<Source>()));
  template <class>
  using Cast = Result;
  operator Result() { return convert(this->value); }
};

template <>
struct type_caster<rocke::Target> : Converted<std::string_view, rocke::target> {};

inline std::span<const uint8_t> contents_of(const bytes& given) {
  return {static_cast<const uint8_t*>(given.data()), given.size()};
}
template <>
struct type_caster<std::span<const uint8_t>> : Converted<bytes, contents_of> {};

template <>
struct type_caster<std::vector<uint8_t>> {
  NB_TYPE_CASTER(std::vector<uint8_t>, const_name("bytes"))
  static handle from_cpp(const Value& binary, rv_policy, cleanup_list*) noexcept {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(binary.data()),
                                     std::ssize(binary));
  }
};

}  // namespace nanobind::detail
