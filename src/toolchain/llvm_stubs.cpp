// Symbols that LLVM's archives ask for, defined here to keep librocke.so small and portable.
#include <cstdint>
#include <random>

// LLD registers every target that LLVM was built with. Empty registrations keep the back ends that
// rocke never uses out of the library, which halves it.
#define ROCKE_OMIT_TARGET(name)                         \
  extern "C" void LLVMInitialize##name##TargetInfo() {} \
  extern "C" void LLVMInitialize##name##Target() {}     \
  extern "C" void LLVMInitialize##name##TargetMC() {}   \
  extern "C" void LLVMInitialize##name##AsmPrinter() {} \
  extern "C" void LLVMInitialize##name##AsmParser() {}

ROCKE_OMIT_TARGET(AArch64)
ROCKE_OMIT_TARGET(ARC)
ROCKE_OMIT_TARGET(ARM)
ROCKE_OMIT_TARGET(AVR)
ROCKE_OMIT_TARGET(BPF)
ROCKE_OMIT_TARGET(CSKY)
ROCKE_OMIT_TARGET(DirectX)
ROCKE_OMIT_TARGET(Hexagon)
ROCKE_OMIT_TARGET(Lanai)
ROCKE_OMIT_TARGET(LoongArch)
ROCKE_OMIT_TARGET(M68k)
ROCKE_OMIT_TARGET(Mips)
ROCKE_OMIT_TARGET(MSP430)
ROCKE_OMIT_TARGET(PowerPC)
ROCKE_OMIT_TARGET(RISCV)
ROCKE_OMIT_TARGET(Sparc)
ROCKE_OMIT_TARGET(SPIRV)
ROCKE_OMIT_TARGET(SystemZ)
ROCKE_OMIT_TARGET(VE)
ROCKE_OMIT_TARGET(WebAssembly)
ROCKE_OMIT_TARGET(X86)
ROCKE_OMIT_TARGET(XCore)
ROCKE_OMIT_TARGET(Xtensa)

// LLD's link-time optimiser would load Polly. rocke links machine code only, so this is never
// called.
void getPollyPluginInfo() {}  // NOLINT(readability-identifier-naming, misc-use-internal-linkage)

// glibc has this from 2.36 on; Ubuntu 22.04 has 2.35. LLVM uses it to name temporary files.
extern "C" uint32_t arc4random() noexcept {
  thread_local std::random_device source;
  return source();
}
