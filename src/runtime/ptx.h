// The kernels that PTX text declares. Drivers before CUDA 12.4 cannot list them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

struct PtxEntry {
  std::string name;
  size_t parameters = 0;
};

// Text that does not begin as PTX does is a ValueError. The driver checks the rest.
std::vector<PtxEntry> read_ptx_entries(std::string_view text);

}  // namespace rocke
