"""A driver for Triton that needs no GPU, so that a kernel's usual host code runs here.

Triton then specialises each kernel as it would on the GPU: on alignment, on integers that are 1,
and on tensors that 32-bit offsets reach. AMD's code runs on an emulator, and Hopper's is only
compiled.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import rocke

_LDS_BYTES = {"sm_90a": 232448, "gfx950": 163840}
_HOPPER_UNITS = 132
_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}


@dataclass(frozen=True)
class _ElementType:
    """Triton remembers a type by its hash, and NumPy gives all the 8-bit floats the same one."""

    name: str
    itemsize: int

    def __str__(self) -> str:
        return self.name


class HostTensor(np.ndarray):
    """An array with the methods that Triton asks of a tensor."""

    @property
    def dtype(self) -> _ElementType:
        return _ElementType(super().dtype.name, self.itemsize)

    def data_ptr(self) -> int:
        return self.ctypes.data

    def ptr_range(self) -> int:
        return self.nbytes

    def stride(self) -> tuple[int, ...]:
        return tuple(stride // self.itemsize for stride in self.strides)


def as_tensors(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x.view(HostTensor) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}


@dataclass
class Driver:
    """The methods are those that Triton calls. `on_load` sees each kernel's source and metadata."""

    arch: str
    emulator: Any = None
    on_load: Callable[[Any, Any], object] = lambda source, metadata: None

    def activate(self) -> None:
        driver.set_active(self)

    @property
    def utils(self) -> "Driver":
        return self

    def get_current_device(self) -> str:
        return self.arch

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        if self.arch == "sm_90a":
            return GPUTarget("cuda", 90, 32)
        return GPUTarget("hip", self.arch, 64 if self.arch.startswith("gfx9") else 32)

    def get_device_properties(self, device: str) -> dict[str, int]:
        units = _HOPPER_UNITS if device == "sm_90a" else rocke.device(f"emu:{device}").compute_units
        return {"multiprocessor_count": units, "max_shared_mem": _LDS_BYTES.get(device, 65536)}

    def load_binary(self, name: str, binary: bytes, shared: int, device: str) -> tuple[Any, ...]:
        """A module, a function, its registers, its spills and the most threads."""
        return name, binary, 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        self.on_load(source, metadata)

        def launch(x: int, y: int, z: int, stream: int, binary: bytes, *rest: Any) -> None:
            if (emulator := driver.active.emulator) is None:
                return
            kinds = source.signature.values()
            args = [
                np.asarray(value) if kind.startswith("*") else _SCALARS[kind](value)
                for kind, value in zip(kinds, rest[-len(kinds) :])
                if kind != "constexpr"
            ]
            args += [None, None]  # Triton appends two scratch pointers
            threads = metadata.num_warps * metadata.warp_size
            emulator.load(binary)[metadata.name].launch((x, y, z), threads, args, metadata.shared)

        return launch
