#include "emulator/arch.h"

#include <array>

#include "emulator/cycle/constants.h"
#include "support/error.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke::emu {

std::span<const Arch> arches() {
  using enum Trait;
  constexpr auto all = [](auto... traits) {
    return ((uint64_t{1} << static_cast<int>(traits)) | ...);
  };
  constexpr uint64_t kCdna = all(Mfma, Agprs, KernargPreload, ByteRegisterIndex,
                                 ScalarOffsetInBounds, ShortLdsCounter, WaitStates);
  constexpr uint64_t kRdna = all(Wave32, WorkgroupProcessors, KeepsOtherHalf, CmpxWritesNoMask,
                                 RepeatsConstants, BoundsModes, SchedulingMode, StoreCounter);
  constexpr uint64_t kRdna3 = kRdna | all(WmmaRepeated, GlcOutranksSlc, PlainAtomicStores);
  constexpr uint64_t kRdna4 = kRdna | all(IdsInTtmp, NoIeeeMode, SplitCounters, ScopeField);
  static constexpr std::array<Arch, 7> kRows = {{
      {"gfx90a", 65536, 110, &kCdna2Cycles,
       kCdna | all(OneMatrixUnit, ScratchInBuffer, PlainAtomicStores, ValuInterlocks)},
      {"gfx942", 65536, 304, &kCdna3Cycles, kCdna | all(FnuzFp8, KnownRounding, WriteBackL2)},
      {"gfx950", 163840, 256, &kCdna4Cycles, kCdna | all(HalfRateF64, WriteBackL2, LateResults)},
      {"gfx1100", 65536, 96, &kRdna3Cycles, kRdna3 | all(TranscendentalHazard, FillsSgprs)},
      {"gfx1151", 65536, 40, &kRdna3Cycles, kRdna3},
      {"gfx1200", 65536, 32, &kRdna4Cycles, kRdna4},
      {"gfx1201", 65536, 64, &kRdna4Cycles, kRdna4},
  }};
  return kRows;
}

const Arch& find_emulated_arch(std::string_view spelling) {
  const std::string given = normalized(spelling);
  const std::string name = find_arch(spelling).value_or(given.substr(0, given.find(':')));
  for (const Arch& arch : arches())
    if (arch.name == name) return arch;
  fail("the emulator has no GPU {}. It emulates {}.", in_quotes(spelling),
       join(arches(), ", ", [](const Arch& arch) { return std::string(arch.name); }));
}

}  // namespace rocke::emu
