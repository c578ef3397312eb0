"""A kernel as LLVM IR text."""

from rocke import _native
from rocke._native import KernelDef


def lower_kernel_to_llvm(
    kernel: KernelDef, *, llvm_flavor: str | None = None, arch: str | None = None
) -> str:
    """The text that is compiled, after all passes.

    `arch` defaults to the target that the kernel was built for, else gfx950.
    """
    return _native.lower_to_llvm(kernel, arch or "", llvm_flavor or "llvm22")
