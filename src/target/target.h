// The table of GPUs. Code asks a Target for a fact or a feature and never compares its name.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

namespace rocke {

// The op table and the atom table name these to say which targets have an op.
enum class Feature : uint8_t {
  Amdgpu,         // AMD's instruction set and code objects
  Ptx,            // NVIDIA's
  Cdna,           // wave64, MFMA, a load counter of six bits
  Cdna2,          // int8 atoms of half the later depth
  Cdna3,          // TF32 and FNUZ fp8 atoms
  Cdna4,          // double-depth and scaled atoms
  Rdna3,          // WMMA whose operands repeat in both half-waves
  Rdna4,          // WMMA without the repeat; split wait counters
  BufferLoads,    // loads through a descriptor that checks bounds
  DirectToLds,    // 4 bytes a lane from global memory to LDS
  DirectToLds16,  // 16 bytes a lane
  LdsTranspose,   // LDS reads that transpose 16-bit elements across lanes
  OcpFp8,         // AMD's conversions and atoms for e4m3fn and e5m2
  Hopper,         // TMA, wgmma, mbarriers, clusters
};

std::string_view name(Feature feature);
std::optional<Feature> find_feature(std::string_view name);

struct Target {
  std::string_view name;
  std::vector<std::string_view> aliases;  // lower case
  int wave_size;
  int lds_bytes;  // that one workgroup may use
  int lds_banks;
  int registers;          // 32-bit registers a lane, shared by the waves of one SIMD
  int max_registers;      // that one wave may use
  int simds;              // in the unit that runs one workgroup
  int compute_units;      // of the usual card, for when there is no device to ask
  int dies;               // that workgroups go round-robin to, each with its own L2
  uint32_t buffer_flags;  // word 3 of a buffer descriptor
  std::vector<Feature> features;

  bool has(Feature feature) const;

  // These three are for AMD's targets. A workgroup runs on one compute unit of CDNA, or on one
  // workgroup processor of RDNA, which is two compute units that pool their LDS.
  int compute_units_of_processor() const { return has(Feature::Cdna) ? 1 : 2; }
  int register_granule() const { return has(Feature::Cdna) ? 8 : 24; }
  // How many workgroups share a processor. `vgprs` counts the AGPRs too.
  int resident_workgroups(int threads, int lds, int vgprs, int sgprs = 0) const;
};

inline constexpr int kMaxBlockSize = 1024;

const std::vector<Target>& targets();

// Takes any spelling that find_arch does.
const Target& target(std::string_view spelling);

}  // namespace rocke
