"""rocke: GPU kernels for AMD and NVIDIA Hopper, with an emulator that needs no GPU.

Names are imported on first use, so `import rocke` loads no native code.
"""

from typing import TYPE_CHECKING, Any

from rocke._lazy import load as _load

if TYPE_CHECKING:
    from rocke import _native as _native
    from rocke import flash_attn as flash_attn
    from rocke import ops as ops
    from rocke import reference as reference
    from rocke._invoke import batch_invariant as batch_invariant
    from rocke.analysis import analyze_hsaco as analyze_hsaco
    from rocke.compiler import compile_kernel as compile_kernel
    from rocke.compiler import optimize_kernel as optimize_kernel
    from rocke.compiler import parse_ir as parse_ir
    from rocke.compiler import print_ir as print_ir
    from rocke.core.ir import *  # noqa: F403
    from rocke.core.lower_llvm import lower_kernel_to_llvm as lower_kernel_to_llvm
    from rocke.devices import device as device
    from rocke.emulator import KernelFault as KernelFault
    from rocke.emulator import KernelWarning as KernelWarning
    from rocke.emulator import assemble as assemble
    from rocke.emulator import open_emulator as open_emulator
    from rocke.errors import CompileError as CompileError
    from rocke.errors import DeviceError as DeviceError
    from rocke.errors import Error as Error
    from rocke.errors import SpillWarning as SpillWarning
    from rocke.layout import Layout as Layout
    from rocke.profiling import profile as profile

# The public names that each module defines.
_NAMES = {
    "_invoke": ("batch_invariant",),
    "analysis": ("analyze_hsaco",),
    "compiler": ("compile_kernel", "optimize_kernel", "parse_ir", "print_ir"),
    "core.ir": (
        "BF8E5M2", "BF8E5M2FNUZ", "BF16", "BUFFER", "F16", "F32", "F64", "FP8E4M3", "FP8E4M3FNUZ",
        "I1", "I8", "I16", "I32", "I64", "TENSOR_MAP", "TF32", "IRBuilder", "KernelDef", "PtrType",
        "SmemType", "TemporalHint", "Type", "Value", "VectorType",
    ),
    "core.lower_llvm": ("lower_kernel_to_llvm",),
    "devices": ("device",),
    "emulator": ("KernelFault", "KernelWarning", "assemble", "open_emulator"),
    "errors": ("CompileError", "DeviceError", "Error", "SpillWarning"),
    "layout": ("Layout",),
    "profiling": ("profile",),
    "tuning": ("tune",),
}  # fmt: skip
_HOMES = {name: f"rocke.{module}" for module, names in _NAMES.items() for name in names}
_SUBMODULES = (
    "analysis", "benchmark", "compiler", "core", "devices", "dispatch", "emulator", "errors",
    "instances", "lang", "layout", "machine", "ops", "profiling", "quantize", "recipes",
    "reference", "runtime", "timing", "tuning",
)  # fmt: skip

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # A module that must load without the extension names it as rocke._native, where it is used.
    # flash_attn needs PyTorch, so dir() does not list it for tools that get every attribute.
    if name in _SUBMODULES or name in ("_native", "flash_attn"):
        return _load(f"rocke.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'rocke' has no attribute {name!r}")
    value = globals()[name] = getattr(_load(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
