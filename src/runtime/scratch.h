// The scratch memory of a loaded kernel, which holds what does not fit in its registers.
#pragma once

#include "runtime/device.h"

namespace rocke {

// In bytes for each thread. An AMD code object states it, and of PTX only the driver knows it.
uint32_t scratch_bytes(const Function& function, std::span<const uint8_t> binary);

}  // namespace rocke
