"""A kernel as LLVM IR text, by the C++ engine, the Python one or both."""

import os
import warnings
from itertools import zip_longest
from typing import TYPE_CHECKING

import rocke
from rocke.errors import Error

if TYPE_CHECKING:
    import rocke.core.python_engine
    from rocke._native import KernelDef

__all__ = ["BACKENDS", "LLVM_FLAVORS", "lower_kernel_to_llvm"]

BACKENDS = ("cpp", "python", "both")
LLVM_FLAVORS = ("llvm20", "llvm22", "llvm23")
_OFF = ("", "0", "false", "no", "off")


def lower_kernel_to_llvm(
    kernel: "KernelDef | str",
    *,
    llvm_flavor: str | None = None,
    arch: str | None = None,
    backend: str | None = None,
) -> str:
    """The text that is compiled, after all passes.

    A str is the text form of a finished kernel, which is lowered as it is and needs no native code.
    `arch` defaults to the target that the kernel was built for, else gfx950. `llvm_flavor` defaults
    to ROCKE_LLVM_FLAVOR, else the compiler's. `backend` defaults to ROCKE_BACKEND, else "cpp".
    """
    backend = _choice(backend, "backend", "ROCKE_BACKEND", BACKENDS) or "cpp"
    llvm_flavor = _choice(llvm_flavor, "llvm_flavor", "ROCKE_LLVM_FLAVOR", LLVM_FLAVORS)
    if isinstance(kernel, str) and (backend == "python" or not _has_native_code(backend)):
        return rocke.core.python_engine.lower_text(kernel, arch, llvm_flavor or "llvm22")
    parsed = rocke._native.parse_ir(kernel) if isinstance(kernel, str) else current(kernel)
    arch = rocke._native.arch_for(parsed, arch or "")
    flavor = llvm_flavor or rocke._native.describe_compiler("", arch)[2]
    if backend == "cpp":
        lower = rocke._native.emit_llvm if isinstance(kernel, str) else rocke._native.lower_to_llvm
        return lower(parsed, arch, flavor)

    finished = rocke._native.ready_to_emit(parsed, arch, isinstance(kernel, str))
    text = rocke.core.python_engine.lower_text(str(finished), arch, flavor)
    if backend == "both":
        _require_same(parsed.name, rocke._native.emit_llvm(finished, arch, flavor), text)
    return text


def current(kernel: "KernelDef") -> "KernelDef":
    """The kernel, with whatever its IRBuilder has written since it was taken."""
    if not isinstance(kernel, rocke._native.KernelDef):
        raise TypeError(
            f"expected a KernelDef, such as builder.kernel, not a {type(kernel).__name__}."
        )
    if refresh := getattr(kernel, "refresh", None):
        refresh()
    return kernel


def _choice(given: str | None, keyword: str, variable: str, allowed: tuple[str, ...]) -> str | None:
    if not (name := given or os.environ.get(variable)):
        return None
    if (plain := str(name).strip().lower()) not in allowed:
        what = keyword if given else variable
        raise ValueError(f"{what} is {name!r}, but must be one of {', '.join(allowed)}.")
    return plain


def _has_native_code(backend: str) -> bool:
    try:
        from rocke import _native  # noqa: F401
    except ImportError as error:
        strict = os.environ.get("ROCKE_CPP_STRICT", "").lower() not in _OFF
        if strict or backend == "both":
            why = "ROCKE_CPP_STRICT" if strict else "the backend 'both'"
            raise Error(f"{why} needs the C++ engine, which cannot load: {error}") from error
        warnings.warn(
            f"the C++ engine cannot load ({error}), so the Python one is used.", stacklevel=3
        )
        return False
    return True


def _require_same(name: str, by_cpp: str, by_python: str) -> None:
    for number, (cpp, python) in enumerate(
        zip_longest(by_cpp.split("\n"), by_python.split("\n")), 1
    ):
        if cpp != python:
            raise Error(
                f"the two engines differ on kernel {name!r} at line {number}, which is a fault in "
                f"rocke.\n  cpp:    {cpp}\n  python: {python}"
            )
