#include "toolchain/llvm_setup.h"

#include <llvm/Config/llvm-config.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Support/TargetSelect.h>

#include <mutex>

#include "support/error.h"
#include "toolchain/compile.h"

namespace rocke {

void initialize_llvm() {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeAMDGPUTargetInfo();
    LLVMInitializeAMDGPUTarget();
    LLVMInitializeAMDGPUTargetMC();
    LLVMInitializeAMDGPUAsmPrinter();
    LLVMInitializeAMDGPUAsmParser();
    LLVMInitializeAMDGPUDisassembler();
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
    // The last line of defence: the verifier refuses what a target lacks before LLVM sees it.
    // LLVM's frames run no destructors as this unwinds, so their memory is lost, not the process.
    llvm::install_fatal_error_handler(
        [](void*, const char* reason, bool) { fail<CompileError>("LLVM failed: {}", reason); });
  });
}

std::string_view llvm_version() { return LLVM_VERSION_STRING; }

}  // namespace rocke
