// The handles of rocke/runtime.h.
#pragma once

#include "capi/boundary.h"
#include "rocke/runtime.h"
#include "serve/bundled_op.h"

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

// lean/ and full/ each define these two. An empty name is the default device.
std::shared_ptr<Device> device_named(std::string_view name);
std::optional<Upgrader> upgrader_of(const rocke_bundle& bundle);

// Refuses a tensor whose address is in a rocke_memory that does not hold all of it. Of any other
// memory nothing is known.
void check_fits(const Tensor& tensor, std::string_view op, std::string_view name);

}  // namespace rocke::capi
