#include "emulator/cycle/constants.h"

namespace rocke::emu {

constexpr CycleConstants kCdna3Cycles = {
    .capacity = {.waves = 8,          // [profiler]
                 .vgprs = 512,        // [limits]
                 .vgpr_granule = 8,   // [limits]
                 .lanes = 64,         // [specs]
                 .lds_bytes = 65536,  // [specs]
                 .lds_granule = 512,  // [limits]
                 .compute_units = 1,
                 .shared_sgprs = true},      // [limits]
    .issue = {.period = 4,                   // [profiler]: one SIMD a cycle, in turn
              .scalar_latency = 4,           // [schedule] WriteSALU
              .vector_latency = 4,           // [schedule] Write32Bit
              .transcendental = 16,          // [schedule] WriteTrans32
              .transcendental_latency = 16,  // likewise
              .f64 = 4,                      // [schedule] WriteDouble
              .f64_latency = 4,              // likewise
              .taken_branch = 32,            // [schedule] WriteBranch
              .matrix_read = 4,              // [pyhip] Three vector instructions hide in 16 cycles,
              .packed_after_matrix = 8},     // and one packed one adds 12.
    .lds = {.port_bytes = 64,                // [profiler]
            .write_bytes = 128,              // [profiler]
            .queue = 8,                      // [gluon LDS throughput]
            // [pyhip] A read of 4 bytes a lane takes 52 cycles, of which 8 are on the ports, and
            // one of 16 bytes takes 64, of which 20 are.
            .latency = 44},
    .memory = {.queue = 12,               // [gluon v8_sliceMN]
               .bytes_per_cycle = 64,     // likewise
               .bytes_in_flight = 32768,  // likewise: the size of the L1 cache
               .latency = 116,            // [mt4g]
               .scalar_latency = 48},     // likewise
};

constexpr CycleConstants kRdna3Cycles = {
    .capacity = {.waves = 16,          // [limits]
                 .vgprs = 1536,        // [limits]
                 .vgpr_granule = 24,   // [limits]
                 .lanes = 32,          // [specs]
                 .lds_bytes = 131072,  // [specs]
                 .lds_granule = 512,   // [limits]
                 .compute_units = 2},
    .issue = {.period = 1,                   // [schedule] GFX11SpeedModel, as is all of this group
              .scalar_latency = 2,           // WriteSALU
              .vector_latency = 5,           // Write32Bit
              .transcendental = 4,           // quarter rate
              .transcendental_latency = 10,  // WriteTrans32
              .f64 = 32,                     // WriteDouble less Write64Bit
              .f64_latency = 38,             // WriteDouble
              .taken_branch = 32,            // WriteBranch
              .matrix_read = 0,              // [calculator]: nothing runs beside a WMMA
              .packed_after_matrix = -1,
              .wmma_16 = 32,  // [calculator], as are the next two
              .wmma_8 = 32,
              .wmma_4 = 16},
    .lds = {.port_bytes = 128,            // [shark]: 32 banks of 4 bytes
            .write_bytes = 128,           // likewise
            .queue = 8,                   // not published: CDNA's
            .latency = 20},               // [schedule] WriteLDS
    .memory = {.queue = 12,               // not published: CDNA's
               .bytes_per_cycle = 64,     // not published: CDNA's
               .bytes_in_flight = 32768,  // [specs]: the size of the L0 cache
               .latency = 116,            // not published: CDNA's
               .scalar_latency = 20},     // [schedule] WriteSMEM
};

constexpr CycleConstants kCdna2Cycles = [] {
  CycleConstants constants = kCdna3Cycles;
  constants.memory.bytes_in_flight = 16384;  // [specs]
  return constants;
}();

constexpr CycleConstants kCdna4Cycles = [] {
  CycleConstants constants = kCdna3Cycles;
  constants.capacity.lds_bytes = 163840;     // [shark]
  constants.capacity.lds_granule = 1280;     // the CDNA 4 instruction set guide
  constants.issue.matrix_read = 8;           // [gluon MFMA co-issue]
  constants.issue.packed_after_matrix = 12;  // likewise
  constants.lds.port_bytes = 128;            // [gluon LDS throughput]
  constants.lds.read_banks = 64;             // [shark]: only reads got wider banks
  return constants;
}();

constexpr CycleConstants kRdna4Cycles = [] {
  CycleConstants constants = kRdna3Cycles;
  constants.issue.transcendental_latency = 9;           // [schedule] GFX12SpeedModel
  constants.issue.wmma_16 = 16;                         // [calculator]
  constants.issue.wmma_8 = constants.issue.wmma_4 = 8;  // likewise
  constants.lds.scatters_wide_reads = false;
  return constants;
}();

}  // namespace rocke::emu
