// The constants of the cycle model. constants.cpp gives the source of each, by these names:
//
//   [profiler]   ROCm/rocprofiler-compute, docs/conceptual/pipeline-descriptions.rst
//   [schedule]   LLVM, lib/Target/AMDGPU/SISchedule.td. Its GCN figures count four cycles as one.
//   [limits]     LLVM, lib/Target/AMDGPU/Utils/AMDGPUBaseInfo.cpp
//   [specs]      ROCm/ROCm, docs/reference/gpu-arch-specs.rst
//   [calculator] ROCm/amd_matrix_instruction_calculator
//   [gluon X]    ROCm/gfx950-gluon-tutorials, the page on X
//   [pyhip]      tingqli/pyhip, docs/mem_latency.md and mfma-valu-coissue.md: measured on an MI308X
//   [shark]      nod-ai/amd-shark-ai, docs/amdgpu_kernel_optimization_guide.md and
//                docs/empirical-lds/lds_summary.md: measured on MI300X, MI350X, W7900 and RX 9070
//                XT
//   [mt4g]       caps-tum/mt4g, sample_results: measured on an MI300X
//   [kittens]    The HipKittens paper, table 5: measured on CDNA 4
//
// No constant is fitted to rocke's own kernels. Changing one takes evidence from outside.
#pragma once

#include <cstdint>

#include "emulator/arch.h"

namespace rocke::emu {

using Cycle = int64_t;

// The unit that runs a workgroup has four SIMDs: a CDNA compute unit, or an RDNA workgroup
// processor, which is two compute units. [profiler] [calculator]
constexpr int kSimds = 4;

struct CycleConstants {
  struct Capacity {
    int waves;         // of a SIMD
    int vgprs;         // of a SIMD, a lane, in waves of `lanes`
    int vgpr_granule;  // likewise
    int lanes;
    uint32_t lds_bytes, lds_granule;
    int compute_units;          // that make up the unit
    bool shared_sgprs = false;  // else every wave has its own
  };
  struct Issue {
    int period;  // a SIMD issues this often, and a plain instruction takes this long
    int scalar_latency, vector_latency;
    int transcendental, transcendental_latency;
    int f64, f64_latency;
    int taken_branch;
    int matrix_read;          // the start of an MFMA, when no vector instruction can issue
    int packed_after_matrix;  // v_pk_*_f32 waits this long after an MFMA ends; -1: not at all
    int wmma_16 = 0, wmma_8 = 0, wmma_4 = 0;  // by the bits of an element
  };
  struct Lds {
    int port_bytes;   // a cycle, each way, between a pair of SIMDs and LDS
    int write_bytes;  // a cycle, into the banks
    int queue;        // instructions, for a pair of SIMDs
    int latency;      // beyond the time on the ports and in the banks
    int read_banks = 32;
    bool scatters_wide_reads = true;  // the lanes that are served together are not neighbours
  };
  struct Memory {
    int queue;  // instructions
    int bytes_per_cycle;
    int bytes_in_flight;
    int latency, scalar_latency;  // of a hit in the nearest cache
  };

  Capacity capacity;
  Issue issue;
  Lds lds;
  Memory memory;
};

extern const CycleConstants kCdna2Cycles, kCdna3Cycles, kCdna4Cycles, kRdna3Cycles, kRdna4Cycles;

}  // namespace rocke::emu
