// The dialects of LLVM IR that ROCm's releases read. PTX is always compiled by the built-in LLVM,
// so its text is the same in every flavor.
#pragma once

#include <span>
#include <string_view>

namespace rocke {

struct Flavor {
  std::string_view name;
  int llvm_major;
  std::string_view data_layout;
  std::string_view no_agprs;  // the attribute of a kernel that has no use for AGPRs
  // What ${llvm.NAME} stands for in the op table.
  std::string_view buffer_suffix, size_cast, size_type, fence_tag;
};

// "llvm20", "llvm22" or "llvm23", in any case. Another name is a ValueError.
const Flavor& llvm_flavor(std::string_view name);

// The flavor of the LLVM that is linked into rocke.
const Flavor& builtin_flavor();

// The newest flavor that this release of LLVM reads.
const Flavor& flavor_for_llvm(int major);

}  // namespace rocke
