// The direct code generator: from a KernelDef to an HSACO through the machine IR, with none of
// LLVM's code generation.
#pragma once

#include "ir/kernel.h"
#include "machine/kernel.h"
#include "toolchain/compile.h"

namespace rocke::machine {

// Verifies and optimises the kernel, and selects its instructions. Registers are still virtual.
// An op that has none is a CompileError that names it.
Kernel select_instructions(ir::KernelDef kernel, const Target& target);

// That, and every pass: ready for emit_assembly or emit_code_object.
Kernel generate(ir::KernelDef kernel, const Target& target, Timings* timings = nullptr);

std::vector<uint8_t> compile_direct(ir::KernelDef kernel, const Target& target,
                                    Timings* timings = nullptr);

}  // namespace rocke::machine
