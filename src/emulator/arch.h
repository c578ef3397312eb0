// What the emulator knows about each GPU. These facts are written apart from the compiler's target
// table on purpose: a mistake that both shared would cancel out.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace rocke::emu {

enum class Trait : uint8_t {
  // Matrix instructions.
  Mfma,           // on a unit of their own, with signed integers
  WmmaRepeated,   // each half-wave holds all of A and B. Otherwise the halves share k out.
  OneMatrixUnit,  // all MFMAs run at the rate of f32, and take each other's sums
  HalfRateF64,    // products of f64
  FnuzFp8,        // fp8 has one NaN and no negative zero
  KnownRounding,  // matrix_math.h has its arithmetic bit for bit
  // The kernel descriptor and the start of a wave.
  Wave32,  // waves have 32 lanes or 64, and lanes permute within 32
  Agprs,
  KernargPreload,
  WorkgroupProcessors,  // a workgroup may span two compute units
  IdsInTtmp,            // the workgroup's index
  NoIeeeMode,           // NaN always clamps to zero
  ScratchInBuffer,      // the stack is a swizzled buffer
  // Instructions.
  KeepsOtherHalf,        // of a register that gets 16 bits
  CmpxWritesNoMask,      // v_cmpx writes EXEC alone
  RepeatsConstants,      // in both halves of a packed instruction that has no op_sel
  ByteRegisterIndex,     // relative moves take 8 bits of M0
  BoundsModes,           // a buffer descriptor chooses its bounds check
  ScalarOffsetInBounds,  // that check counts the scalar offset
  SchedulingMode,        // a hardware register
  // Counters and caches: see sanitizer/memory_model.h.
  StoreCounter,   // stores count apart from loads
  SplitCounters,  // scalar accesses count apart from LDS, and each counter has its instruction
  ShortLdsCounter,
  ScopeField,         // scope:SCOPE_DEV, in place of cache bits
  GlcOutranksSlc,     // a load with both is still coherent
  WriteBackL2,        // a release needs buffer_wbl2
  PlainAtomicStores,  // an atomic store looks like any other
  // Hazards.
  WaitStates,            // the code must keep dependent instructions apart
  ValuInterlocks,        // but not those of the vector ALU alone
  LateResults,           // an MFMA's result takes longer to be written
  TranscendentalHazard,  // nothing waits for such a result
  FillsSgprs,            // a wave of 32 must start with 16 SGPRs
};

struct CycleConstants;

struct Arch {
  std::string_view name;
  uint32_t lds_bytes;  // the most that one workgroup may use
  int compute_units;   // of its largest product
  const CycleConstants* cycles;
  uint64_t traits;  // a bit for each

  bool has(Trait trait) const { return (traits >> static_cast<int>(trait) & 1) != 0; }
};

std::span<const Arch> arches();

// A GPU that the emulator lacks is a ValueError.
const Arch& find_emulated_arch(std::string_view spelling);

}  // namespace rocke::emu
