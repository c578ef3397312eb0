// rocke._native.Request and Plan. Each keeps its op alive.
#pragma once

#include <algorithm>

#include "ops/executor.h"
#include "python/bindings.h"

namespace rocke::python {

struct PyRequest {
  std::shared_ptr<Executor> executor;
  Request request;
  std::vector<nb::object> owners;  // of its tensors
  std::shared_ptr<const Prepared> prepared;
};

struct PyPlan {
  std::shared_ptr<Executor> executor;
  const Target* target;
  Plan plan;
};

// The index of the port or option with that name; the number of entries if there is none.
template <class Entry>
size_t find_entry(const std::vector<Entry>& entries, nb::handle name) {
  const auto found = std::ranges::find(entries, nb::cast<std::string_view>(name), &Entry::name);
  return static_cast<size_t>(found - entries.begin());
}

Option to_option(const OptionInfo& info, nb::handle value);

}  // namespace rocke::python
