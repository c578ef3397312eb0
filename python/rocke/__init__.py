"""rocke: GPU kernels for AMD and NVIDIA Hopper, with an emulator that needs no GPU.

Names are imported on first use, so `import rocke` loads no native code.
"""

from importlib import import_module
from typing import Any

# Each public name, and the module that defines it.
_HOMES = {
    "CompileError": "rocke.errors",
    "DeviceError": "rocke.errors",
    "Error": "rocke.errors",
    "KernelFault": "rocke.emulator",
    "Layout": "rocke.layout",
    "assemble": "rocke.emulator",
    "analyze_hsaco": "rocke.analysis",
    "compile_kernel": "rocke.compiler",
    "device": "rocke.devices",
    "lower_kernel_to_llvm": "rocke.core.lower_llvm",
    "open_emulator": "rocke.emulator",
    "optimize_kernel": "rocke.compiler",
    "parse_ir": "rocke.compiler",
    "print_ir": "rocke.compiler",
    "profile": "rocke.profiling",
}
_SUBMODULES = ("core", "dispatch", "instances", "lang", "machine", "ops", "recipes", "reference", "runtime")

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"rocke.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rocke' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
