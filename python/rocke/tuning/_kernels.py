"""A call of a user's kernel, with copies of its tensors that share memory as the originals do."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocke import _native, devices
from rocke._arrays import Call, as_tensor, numpy_dtype
from rocke._invoke import Invocation
from rocke._native import Device, Operation, Plan, Tensor
from rocke.tuning._problems import name_if_shared

_ALIGNMENT = 16

# These are apart from the Kernel's own, so that trials leave its plans and warnings alone.
_program = lru_cache(8)(_native.Program)


@dataclass(frozen=True)
class _Memory:
    contents: NDArray[np.uint8]
    misalignment: int  # which pickling would lose

    def copy(self) -> NDArray[np.uint8]:
        room = np.empty(self.contents.size + _ALIGNMENT, np.uint8)
        placed = room[(self.misalignment - room.ctypes.data) % _ALIGNMENT :][: self.contents.size]
        placed[:] = self.contents
        return placed


@dataclass(frozen=True)
class _View:
    memory: int
    first: int  # the byte at which element 0 is
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


@dataclass(frozen=True)
class KernelCall:
    """It holds no Python function, so an executor can send it to a worker."""

    op: str
    program: str
    problem: str  # the call's text, after the kernel's name
    memories: list[_Memory]
    views: dict[str, _View]
    settings: dict[str, Any]
    device: str | Device | None
    config: str | None
    codegen: str = "llvm"

    @classmethod
    def of(cls, invocation: Invocation) -> "KernelCall":
        op, options = invocation.operation, invocation.options
        assert op.program is not None
        arrays = {name: each for name, each in invocation.arrays.items() if name != "print_log"}
        call = Call(invocation.device, **arrays)
        gpu = next((tensor.gpu for tensor in call.tensors.values()), None)
        memories, views = _saved(call, devices.device(gpu or "emu:gfx950"))
        problem = op.request(call.tensors, options, None, "llvm").call.partition(" ")[2]
        device = name_if_shared(call.device) if gpu or invocation.device else None
        how = invocation.config, invocation.codegen
        return cls(op.name, op.program, problem, memories, views, options, device, *how)

    @classmethod
    def of_text(cls, op: Operation, problem: str, config: str | None = None) -> "KernelCall":
        """Floats are drawn from the normal distribution. Integers, which may be indices, are 0."""
        assert op.program is not None
        tensors, options = op.read(problem)
        random = np.random.default_rng(0)
        memories: list[_Memory] = []
        views: dict[str, _View] = {}
        for name, (dtype, shape, strides, offset, original) in tensors.items():
            if original != name:
                if original not in views or tensors[original][:4] != tensors[name][:4]:
                    raise ValueError(f"{name} is the same view as {original}, so write it alike.")
                views[name] = views[original]
                continue
            kind = numpy_dtype(dtype)
            reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
            count = sum(map(abs, reaches)) + 1 if all(shape) else 0
            values = np.zeros(count, kind)
            if kind.kind not in "iub":
                values[:] = random.standard_normal(count, np.float32)
            first = -sum(min(reach, 0) for reach in reaches) * kind.itemsize if count else 0
            views[name] = _View(len(memories), first, dtype, shape, strides)
            memories.append(_Memory(values.view(np.uint8), (offset - first) % _ALIGNMENT))
        return cls(op.name, op.program, problem, memories, views, options, None, config)

    @property
    def operation(self) -> Operation:
        return _program(self.program).operation

    def options(self) -> dict[str, Any]:
        return self.settings

    def plan(self, arch: str, device: Device | None = None, config: str | None = None) -> Plan:
        return self.operation.plan(self.problem, arch, device, config or "")

    def tensors(self, device: Device, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Fresh copies on the device."""
        views = self.views if names is None else {name: self.views[name] for name in names}
        needed = {view.memory for view in views.values()}
        held = {index: device.upload(self.memories[index].copy()) for index in needed}
        return {
            name: _native.view_into(held[v.memory], v.first, v.dtype, v.shape, v.strides)
            for name, v in views.items()
        }

    def size_in_bytes(self) -> int:
        """Of its tensors, each distinct view and each repeated element once."""
        return sum(
            numpy_dtype(view.dtype).itemsize
            * math.prod(n if step else min(n, 1) for n, step in zip(view.shape, view.strides))
            for view in set(self.views.values())
        )

    def __str__(self) -> str:
        return self.problem


def _saved(call: Call, holder: Device) -> tuple[list[_Memory], dict[str, _View]]:
    """Tensors whose spans meet go in one memory."""
    spans = {name: _span(tensor) for name, tensor in call.tensors.items()}
    ranges: list[list[int]] = []
    homes = {}
    for name, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        if not ranges or start >= ranges[-1][1]:
            ranges.append([start, end])
        ranges[-1][1] = max(ranges[-1][1], end)
        homes[name] = len(ranges) - 1
    memories = [_Memory(np.empty(b - a, np.uint8), a % _ALIGNMENT) for a, b in ranges]
    views = {}
    for name, tensor in call.tensors.items():
        home, (start, end) = homes[name], spans[name]
        base = ranges[home][0]
        part = memories[home].contents[start - base : end - base]
        _native.copy_span(holder, tensor, as_tensor(part, "a copy"), call.stream)
        views[name] = _View(home, tensor.address - base, tensor.dtype, tensor.shape, tensor.strides)
    return memories, views


def _span(tensor: Tensor) -> tuple[int, int]:
    parts = _native.spans_of(tensor)
    start = parts[0].address if parts else tensor.address
    return start, start + sum(part.shape[0] for part in parts) * numpy_dtype(tensor.dtype).itemsize
