// The MessagePack note in which a code object describes its kernels.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/code_object.h"

namespace rocke {

struct MetadataNote {
  struct Kernel {
    KernelMetadata metadata;  // without the descriptor and the addresses
    std::string symbol;       // of the descriptor
  };
  std::string target;  // "amdgcn-amd-amdhsa--gfx942:xnack-"; may be empty
  std::vector<Kernel> kernels;
};

// A note that is malformed, too large or nested too deeply is a ValueError.
MetadataNote read_metadata_note(std::span<const uint8_t> bytes);

}  // namespace rocke
