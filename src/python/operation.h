// rocke._native.Request and Plan. Each keeps its op alive.
#pragma once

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

}  // namespace rocke::python
