"""A kernel in the machine IR."""

from collections.abc import Iterable

from rocke import _native

PASSES = tuple(_native.machine_passes())


class Kernel:
    """str() gives its text, which `parse` reads back.

    Methods that take `passes` run those of PASSES that it names, in the order of PASSES. The
    default is all but "rotate", "spill" and "layout". With (), the code comes out as written.
    """

    def __init__(self, native: _native.MachineKernel) -> None:
        self._native = native

    @property
    def name(self) -> str:
        return self._native.name

    @property
    def arch(self) -> str:
        return self._native.arch

    def after(self, passes: Iterable[str] | None = None) -> "Kernel":
        """A copy that has been through these passes."""
        return Kernel(self._native.after(_names(passes)))

    def assembly(self, passes: Iterable[str] | None = None) -> str:
        """In LLVM's syntax, with the descriptor and the metadata."""
        return self._native.assembly(_names(passes))

    def compile(self, passes: Iterable[str] | None = None) -> bytes:
        """The HSACO."""
        return self._native.compile(_names(passes))

    def __str__(self) -> str:
        return str(self._native)

    def __repr__(self) -> str:
        return f"<machine kernel {self.name} for {self.arch}>"


def parse(text: str, arch: str) -> Kernel:
    """A kernel from its text. A mistake is a CompileError that gives the line."""
    if not isinstance(text, str) or not isinstance(arch, str):
        raise TypeError("parse takes the kernel's text and the target's name, both as str.")
    return Kernel(_native.parse_machine_ir(text, arch))


def select(kernel: _native.KernelDef, arch: str | None = None) -> Kernel:
    """The instructions that the direct code generator starts from, on virtual registers."""
    return Kernel(_native.select_instructions(kernel, _native.arch_for(kernel, arch or "")))


def _names(passes: Iterable[str] | None) -> list[str] | None:
    if passes is None:
        return None
    names = list(passes)
    if isinstance(passes, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"passes is a list of names from {PASSES}, not {passes!r}.")
    return names
