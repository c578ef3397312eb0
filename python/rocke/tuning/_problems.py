"""What can be tuned: a problem of the catalogue, or a copy of the caller's own call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocke import _native, devices
from rocke._arrays import Call, as_tensor, numpy_dtype
from rocke._invoke import Invocation, operation
from rocke._native import Device, Tensor
from rocke.catalogue._problem import Data, Problem

# A prime, so that rows of a repeated block of random numbers still differ.
_BLOCK = 1_000_003


def name_if_shared(device: Device) -> str | Device:
    """An emulator with options of its own is not the one that its name opens."""
    return device.name if devices.device(device.name) is device else device


class QuickData(Data):
    """Repeats a block of random numbers, since drawing a large tensor takes longer than tuning."""

    def normal(
        self, shape: Sequence[int], dtype: str, scale: float = 1, by_columns: bool = False
    ) -> Any:
        if math.prod(shape) <= _BLOCK:
            return super().normal(shape, dtype, scale, by_columns)
        block = super().normal((_BLOCK,), dtype, scale)
        values = np.resize(block.view(f"u{block.itemsize}"), math.prod(shape)).view(block.dtype)
        return self.made(shape, dtype, lambda _: values, by_columns)


@dataclass(frozen=True)
class Saved:
    """A tensor's bytes on the host, with its strides and alignment, which pickling would lose."""

    span: NDArray[np.uint8]
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    first: int  # where in the span element 0 is
    misalignment: int  # of the span

    @classmethod
    def of(cls, tensor: Tensor, device: Device, stream: int = 0) -> "Saved":
        size = numpy_dtype(tensor.dtype).itemsize
        parts = _native.spans_of(tensor)
        start = parts[0].address if parts else tensor.address
        span = np.empty(sum(part.shape[0] for part in parts) * size, np.uint8)
        _native.copy_span(device, tensor, as_tensor(span, "a copy"), stream)
        strides = tuple(stride * size for stride in tensor.strides)
        return cls(span, tensor.dtype, tensor.shape, strides, tensor.address - start, start % 16)

    def array(self) -> NDArray[Any]:
        """A fresh copy."""
        room = np.empty(self.span.size + 16, np.uint8)
        start = (self.misalignment - room.ctypes.data) % 16
        room[start : start + self.span.size] = self.span
        dtype = numpy_dtype(self.dtype)
        return np.ndarray(self.shape, dtype, room, start + self.first, self.strides)


@dataclass(frozen=True)
class Captured:
    """The first op that a function would run, on copies of its tensors."""

    op: str
    call: str
    tensors: dict[str, Saved]
    settings: dict[str, Any]
    device: str | Device | None
    config: str | None

    @classmethod
    def of(cls, invocation: Invocation) -> "Captured":
        name = invocation.operation.name
        call = Call(invocation.device, **invocation.arrays)
        gpu = next((tensor.gpu for tensor in call.tensors.values()), None)
        holder = devices.device(gpu or "emu:gfx950")
        tensors = {key: Saved.of(each, holder, call.stream) for key, each in call.tensors.items()}
        device = name_if_shared(call.device) if gpu or invocation.device else None
        text = invocation.plan(call.device.arch if device else "gfx950").call
        return cls(name, text, tensors, invocation.options, device, invocation.config)

    def inputs(self, data: Data) -> dict[str, Any]:
        return {name: saved.array() for name, saved in self.tensors.items()}

    def options(self) -> dict[str, Any]:
        return self.settings

    def __str__(self) -> str:
        return self.call.partition(" ")[2]


Tunable = Problem | Captured


def call_of(problem: Tunable, arch: str) -> str:
    return problem.call if isinstance(problem, Captured) else problem.plan(arch).call


def host_arrays(problem: Tunable, device: Device) -> tuple[dict[str, Any], _native.Plan]:
    """Its inputs, and zeros for the outputs that a call would make; and the dispatcher's plan."""
    arrays = problem.inputs(QuickData(np.random.default_rng(0)))
    plan = Invocation(operation(problem.op), arrays, problem.options(), device, None, "llvm").plan()
    for name, shape, dtype in plan.outputs:
        arrays[name] = np.zeros(shape, numpy_dtype(dtype))
    return arrays, plan
