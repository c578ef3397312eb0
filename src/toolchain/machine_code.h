// LLVM's machine-code layer for one AMD GPU. For files of this folder only.
#pragma once

#include <llvm/MC/MCAsmInfo.h>
#include <llvm/MC/MCInstrInfo.h>
#include <llvm/MC/MCRegisterInfo.h>
#include <llvm/MC/MCSubtargetInfo.h>
#include <llvm/MC/MCTargetOptions.h>
#include <llvm/MC/TargetRegistry.h>

#include <memory>
#include <string>

#include "support/error.h"
#include "support/text.h"
#include "toolchain/llvm_setup.h"

namespace rocke {

struct MachineCode {
  MachineCode(const std::string& arch, const std::string& features) {
    initialize_llvm();
    std::string problem;
    target = llvm::TargetRegistry::lookupTarget(triple, problem);
    ensure(target != nullptr, problem);
    // Asked directly, LLVM would print a warning and carry on with no GPU at all.
    subtarget.reset(target->createMCSubtargetInfo(triple, "", ""));
    if (!subtarget->isCPUStringValid(arch)) fail("{} is not an AMD GPU.", in_quotes(arch));
    subtarget.reset(target->createMCSubtargetInfo(triple, arch, features));
    registers.reset(target->createMCRegInfo(triple));
    syntax.reset(target->createMCAsmInfo(*registers, triple, options));
    instructions.reset(target->createMCInstrInfo());
  }

  llvm::Triple triple{"amdgcn-amd-amdhsa"};
  llvm::MCTargetOptions options;
  const llvm::Target* target = nullptr;
  std::unique_ptr<llvm::MCSubtargetInfo> subtarget;
  std::unique_ptr<llvm::MCRegisterInfo> registers;
  std::unique_ptr<llvm::MCAsmInfo> syntax;
  std::unique_ptr<llvm::MCInstrInfo> instructions;
};

}  // namespace rocke
