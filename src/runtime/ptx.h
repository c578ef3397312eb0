// What the runtime must know of PTX text. Drivers before CUDA 12.4 cannot list its kernels or
// their parameters.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

struct PtxEntry {
  std::string name;
  std::vector<size_t> parameter_bytes;
  // The dynamic shared memory that every launch must give it. rocke's compiler puts this in the
  // name of the array that the kernel uses: `.extern .shared .b8 rocke$lds$1024[]`.
  uint32_t lds_bytes = 0;
  // It waits for the kernel before it by itself, with the IR's wait_for_earlier_kernels.
  bool starts_early = false;
};

struct PtxModule {
  std::string version;  // "8.4"
  // The oldest driver that reads that version, as cuDriverGetVersion counts: 12040.
  int oldest_driver = 0;
  std::vector<PtxEntry> entries;
};

// Text that does not begin as PTX does is a ValueError. The driver checks the rest.
PtxModule read_ptx(std::string_view text);

}  // namespace rocke
