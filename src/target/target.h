// The table of GPUs. Code asks a Target for the fact or the capability that it depends on, and
// never for a name or a generation, so a new GPU gets only what its row lists.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace rocke {

// The op table and the atom table name these to say which targets have an op.
enum class Feature : uint8_t {
  Amdgpu,  // AMD's instructions and code objects
  Ptx,     // NVIDIA's, which ptxas schedules and gives registers

  // Matrix instructions. atoms.cpp has their shapes and layouts.
  Mfma,             // 16-bit and f32 atoms, on a unit that runs beside the vector ALU
  MfmaShallowI8,    // 16x16x16 in int8
  MfmaI8,           // 16x16x32 in int8
  MfmaTf32,         // 16x16x8 in TF32
  MfmaOcpFp8,       // 16x16x32 in e4m3fn and e5m2
  MfmaDoubleDepth,  // 16x16x32 in 16 bits, and 16x16x64 in int8
  MfmaScaled,       // OCP floats of up to 8 bits, with a factor for each 32 along k
  Wmma,             // atoms that run on the vector ALU, in one of the next two layouts
  WmmaRepeated,     // both half-waves hold all 16 k of an operand
  WmmaHalved,       // each half-wave holds 8 of them
  Wgmma,            // asynchronous atoms of four waves, which read operands from LDS

  // Arithmetic.
  FnuzFp8,            // conversions and MFMA atoms for e4m3fnuz and e5m2fnuz
  OcpFp8,             // AMD's conversions for e4m3fn and e5m2
  PackedConversions,  // one instruction rounds two f32 to f16 or bf16, to nearest
  PackedBf16,         // arithmetic on pairs of bf16
  VectorAtomics,      // one instruction adds four f32 to global memory

  // Registers and lanes.
  Wave64,            // lane masks of 64 bits
  Agprs,             // a second file of vector registers, for accumulators
  RegisterTransfer,  // some waves of a workgroup can hand their registers to others
  SwapRows,          // lanes 16 apart exchange a register with no trip through LDS
  SwapLanes,         // two registers exchange halves, between lanes 16 or 32 apart

  // Copy engines.
  BufferLoads,    // loads through a descriptor that checks bounds
  DirectToLds,    // 4 bytes a lane from global memory to LDS
  DirectToLds16,  // 16 bytes a lane
  LdsTranspose,   // LDS reads that transpose 16-bit elements across lanes
  LdsMatrices,    // LDS reads and writes of 8x8 matrices: ldmatrix and stmatrix
  Tma,            // copies of whole tiles, which a tensor map describes

  // Waits and barriers. An AMD GPU has one of the first three.
  CombinedCounter,  // vmcnt counts loads and stores, and lgkmcnt LDS and scalar accesses
  StoreCounter,     // as that, but vscnt counts the stores
  SplitCounters,    // each of the four has a counter and an instruction of its own
  Mbarriers,        // barriers in LDS that count arrivals and bytes
  Clusters,         // workgroups that run together and reach each other's LDS
  EarlyLaunch,      // a kernel starts while the one before it runs, and waits for that itself

  // Errata that change results. Those that only a compiler meets are in instruction_set.h.
  FlushesSubnormalFactors,  // 16-bit atoms read a subnormal operand as zero
  ShortFp8Sums,             // atoms keep about 14 bits of a sum of 8-bit floats
};

std::string_view name(Feature feature);
std::optional<Feature> find_feature(std::string_view name);

struct InstructionSet;

// What one compute unit of the usual card sustains in a second, for kernels/estimator.h.
struct Rates {
  double products;    // multiply-adds of 16-bit elements
  double f32_gain;    // how many times as many of f32
  double byte_gain;   // and of 8-bit elements
  double operations;  // vector instructions, times their lanes
  double loads;       // bytes from L2
  double memory;      // its share of the device's bytes
  // These are seconds.
  double latency;       // of a load that misses the caches
  double first_launch;  // of an empty kernel, between two events
  double launch;        // of each that follows it
  // In place of `memory`, for the target's other cards, by a word of their names.
  std::vector<std::pair<std::string_view, double>> memory_of_cards = {};
};

// A processor is what runs one workgroup: one compute unit, or two that pool their LDS.
struct Target {
  std::string_view name;
  std::vector<std::string_view> aliases;      // lower case
  std::vector<std::string_view> generations;  // for users' kernels alone: see has_named
  int wave_size;
  int lds_bytes;  // that one workgroup may use
  int lds_banks;
  int registers;         // 32-bit registers a lane, shared by the waves of one SIMD
  int max_registers;     // that one wave may use
  int register_granule;  // a wave is given a multiple of this
  int sgprs;             // of one SIMD, or 0 if they never limit its waves
  int wave_slots;        // of one SIMD
  int simds;             // of one processor
  int compute_units_of_processor;
  int compute_units;      // of the usual card, for when there is no device to ask
  int dies;               // that workgroups go round-robin to, each with its own L2
  uint32_t buffer_flags;  // word 3 of a buffer descriptor
  // The lanes whose 16-byte LDS reads are served together differ by any XOR of these. It is empty
  // where they are neighbours.
  std::vector<int> wide_read_lanes;
  Rates rates;
  std::vector<Feature> features;
  const InstructionSet* isa = nullptr;  // of an AMD GPU

  bool has(Feature feature) const;
  // What a user's kernel asks: the name of a feature or a generation. Nothing if it is neither.
  std::optional<bool> has_named(std::string_view wanted) const;

  // How many workgroups share one of AMD's processors. `vgprs` counts the AGPRs too.
  int resident_workgroups(int threads, int lds, int vgprs, int used_sgprs = 0) const;
};

inline constexpr int kMaxBlockSize = 1024;

const std::vector<Target>& targets();

// Takes any spelling that find_arch does.
const Target& target(std::string_view spelling);

}  // namespace rocke
