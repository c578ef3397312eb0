"""From a kernel to a binary, in this process."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from rocke import _native
from rocke._native import KernelDef
from rocke.core.lower_llvm import lower_kernel_to_llvm

CODE_GENERATORS = ("llvm", "direct")


@dataclass(frozen=True)
class KernelArtifact:
    """A compiled kernel."""

    kernel: KernelDef
    arch: str
    hsaco: bytes = field(repr=False)  # for sm_90a, PTX text
    llvm_text: str = field(repr=False)  # empty from the direct code generator
    timings: dict[str, float]  # milliseconds in each stage, and their "total"
    codegen: str = "llvm"

    @property
    def kernel_name(self) -> str:
        """The name to look up in the loaded module."""
        return self.kernel.symbol

    @cached_property
    def ir_text(self) -> str:
        return print_ir(self.kernel)

    @cached_property
    def assembly(self) -> str:
        if self.codegen == "direct":
            return _native.direct_assembly(self.kernel, self.arch)
        return _native.llvm_to_assembly(self.llvm_text, self.arch)


def compile_kernel(
    kernel: KernelDef, *, arch: str | None = None, codegen: str = "llvm"
) -> KernelArtifact:
    """Compiles for `arch`: by default the target that the kernel was built for, else gfx950."""
    if codegen not in CODE_GENERATORS:
        raise ValueError(f"codegen is {codegen!r}, but must be llvm or direct.")
    arch = _native.arch_for(kernel, arch or "")
    start = time.perf_counter()
    if codegen == "direct":
        llvm_text = ""
        hsaco, stages = _native.compile_direct(kernel, arch)
    else:
        llvm_text = lower_kernel_to_llvm(kernel, arch=arch)
        lowering = time.perf_counter() - start
        hsaco, later = _native.compile_llvm(llvm_text, arch)
        stages = [("lower", lowering), *later]
    stages.append(("total", time.perf_counter() - start))
    return KernelArtifact(kernel, arch, hsaco, llvm_text, {k: 1e3 * s for k, s in stages}, codegen)


def print_ir(kernel: KernelDef) -> str:
    """The kernel's text form, which `parse_ir` reads."""
    if not isinstance(kernel, KernelDef):
        raise TypeError(f"print_ir takes a KernelDef, not a {type(kernel).__name__}.")
    return str(kernel)


def parse_ir(text: str) -> KernelDef:
    """A verified kernel from its text form."""
    return _native.parse_ir(text)


def optimize_kernel(kernel: KernelDef) -> KernelDef:
    """A copy of the kernel after the passes that lowering runs."""
    return _native.optimize_kernel(kernel)
