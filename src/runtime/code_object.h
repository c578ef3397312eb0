// Reads an AMD code object (HSACO) from any compiler, without LLVM. The bytes are untrusted.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/launch.h"

namespace rocke {

// One entry of a kernel's `.args` metadata.
struct KernelParameter {
  std::string name;  // may be empty
  std::string kind;  // ".value_kind": "global_buffer", "by_value", "hidden_block_count_x", ...
  uint32_t offset = 0;
  uint32_t size = 0;

  bool hidden() const { return kind.starts_with("hidden_"); }
};

struct KernelMetadata {
  std::string name;
  std::vector<KernelParameter> parameters;  // each lies inside kernarg_bytes
  uint32_t kernarg_bytes = 0;
  // HIP reads every parameter from its caller, but gives the kernel only this many bytes.
  uint32_t delivered_bytes = 0;
  uint32_t lds_bytes = 0;      // static
  uint32_t scratch_bytes = 0;  // a lane
  bool dynamic_stack = false;
  uint32_t wave_size = 0;
  uint32_t max_block_size = 0;
  uint32_t vgprs = 0, agprs = 0, sgprs = 0;
  uint32_t vgpr_spills = 0, sgpr_spills = 0;
  std::array<uint8_t, 64> descriptor{};  // the hardware's kernel descriptor
  uint64_t descriptor_address = 0;       // addresses are offsets into CodeObject::image
  uint64_t entry_address = 0;
  uint64_t code_bytes = 0;  // its symbol's size or, with none, the rest of its segment
};

struct Segment {
  uint64_t address = 0, bytes = 0;
  bool writable = false, executable = false;
};

// The loader stores (address of the image + value) in the eight bytes at `address`.
struct Relocation {
  uint64_t address = 0, value = 0;
};

struct CodeObject {
  std::string arch;  // "gfx942", whether or not the target table has it
  int version = 0;   // of the code object format: 4, 5 or 6
  std::vector<KernelMetadata> kernels;
  std::vector<uint8_t> image;  // the loadable segments, each at its address
  std::vector<Segment> segments;
  std::vector<Relocation> relocations;

  std::vector<std::string> kernel_names() const;
  // An unknown name is a ValueError that lists the kernels.
  const KernelMetadata& kernel(std::string_view name) const;
};

// A damaged, truncated or foreign file is a ValueError that says what is wrong with it.
CodeObject read_code_object(std::span<const uint8_t> bytes);

// Checks `plan` against the kernel (argument count, kinds and sizes; block size; grid; LDS) and
// returns its kernarg segment with the explicit arguments in place and the hidden ones zero.
std::vector<uint8_t> pack_launch(const CodeObject& object, const KernelMetadata& kernel,
                                 const LaunchPlan& plan);

// The arguments that HIP takes from one packed buffer: those bytes that the kernel declares. What
// the buffer is too short for is zero.
std::vector<Argument> unpack_arguments(const KernelMetadata& kernel,
                                       std::span<const uint8_t> buffer);

}  // namespace rocke
