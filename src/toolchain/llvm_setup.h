// One-time set-up of the LLVM that is linked in. For files of this folder only.
#pragma once

namespace rocke {

// Registers the AMDGPU and NVPTX targets, and turns LLVM's fatal errors into CompileError.
void initialize_llvm();

}  // namespace rocke
