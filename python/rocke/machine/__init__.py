"""Kernels written as real AMD instructions, with registers, waits and hazards left to passes."""

from rocke import _native
from rocke._native import MachineKernel as Kernel
from rocke.machine._builder import Buffer, Builder, Register

__all__ = ["PASSES", "Buffer", "Builder", "Kernel", "Register", "parse", "select"]

PASSES = tuple(_native.machine_passes())


def parse(text: str, arch: str) -> Kernel:
    """A kernel from its text. A mistake is a CompileError that gives the line."""
    if not isinstance(text, str) or not isinstance(arch, str):
        raise TypeError("parse takes the kernel's text and the target's name, both as str.")
    return _native.parse_machine_ir(text, arch)


def select(kernel: _native.KernelDef, arch: str | None = None) -> Kernel:
    """The instructions that the direct code generator starts from, on virtual registers."""
    return _native.select_instructions(kernel, _native.arch_for(kernel, arch or ""))
