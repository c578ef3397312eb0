// The handles of rocke/runtime.h.
#pragma once

#include "capi/boundary.h"
#include "ops/executor.h"
#include "rocke/runtime.h"

// NOLINTBEGIN(readability-identifier-naming)
struct rocke_device {
  std::shared_ptr<rocke::Device> device;
};

struct rocke_op {
  rocke::recipe::Launcher launcher;
  std::function<std::shared_ptr<const rocke::Prepared>(const rocke::Request&,
                                                       const std::shared_ptr<rocke::Device>&)>
      prepare;
};
// NOLINTEND(readability-identifier-naming)

namespace rocke::capi {

// An empty name is the default device. lean/ and full/ each define it.
std::shared_ptr<Device> device_named(std::string_view name);

// Refuses a tensor whose address is in a rocke_memory that does not hold all of it. Of any other
// memory nothing is known.
void check_fits(const Tensor& tensor, std::string_view op, std::string_view name);

}  // namespace rocke::capi
