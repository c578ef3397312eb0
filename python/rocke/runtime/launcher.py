"""Launches a compiled kernel with arguments by name, as rocKE programs do."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rocke import _arrays, _native, devices
from rocke.analysis import analyze_hsaco
from rocke.compiler import KernelArtifact

__all__ = ["KernelLauncher", "LaunchConfig", "LaunchSummary", "no_fence"]

_may_fence = ContextVar("may_fence", default=True)


@dataclass
class LaunchConfig:
    stream: int = 0  # 0 is the framework's current stream
    grid: Sequence[int] = (1, 1, 1)  # in workgroups
    block: Sequence[int] = (64, 1, 1)
    shared_bytes: int = 0
    fence: bool = True  # wait for the kernel


@dataclass(frozen=True)
class LaunchSummary:
    launches: int


@contextmanager
def no_fence() -> Iterator[None]:
    """Within this, no launch waits for its kernel."""
    token = _may_fence.set(False)
    try:
        yield
    finally:
        _may_fence.reset(token)


class KernelLauncher:
    """One kernel of a binary. `signature` gives each parameter's "name" and "type", in order.

    It runs where its arrays are; for host arrays, on `device` or the default one. With no GPU and
    no ROCKE_DEVICE, that is the emulator of the binary's own target.
    """

    def __init__(
        self,
        *,
        hsaco: bytes,
        kernel_name: str,
        signature: Sequence[Mapping[str, Any]],
        cache_key: object = None,
        device: str | devices.Device | None = None,
    ) -> None:
        for entry in signature:
            if not isinstance(entry, Mapping) or not {"name", "type"} <= entry.keys():
                raise TypeError(f'an entry of a signature has a "name" and a "type": {entry!r}.')
        self.kernel_name = kernel_name
        self.signature = tuple(signature)
        self.cache_key = cache_key
        self._hsaco = hsaco
        self._device = device
        self._loaded: dict[str | None, tuple[devices.Device, _native.Kernel]] = {}

    @classmethod
    def from_artifact(
        cls, artifact: KernelArtifact, *, device: str | devices.Device | None = None
    ) -> "KernelLauncher":
        kernel = artifact.kernel
        pairs = zip(kernel.parameter_names, kernel.parameter_types)
        signature = [{"name": name, "type": kind} for name, kind in pairs]
        return cls(
            hsaco=artifact.hsaco,
            kernel_name=artifact.kernel_name,
            signature=signature,
            device=device,
        )

    def __call__(self, values: Mapping[str, Any], *, config: LaunchConfig) -> LaunchSummary:
        """A pointer takes an array, a device address or None; any other parameter, a number."""
        self._prepare(values, config)()
        return LaunchSummary(launches=1)

    def bind(self, values: Mapping[str, Any], *, config: LaunchConfig) -> Callable[[], None]:
        """A function that launches with these arguments and does not wait."""
        return self._prepare(values, replace(config, fence=False))

    def _prepare(self, values: Mapping[str, Any], config: LaunchConfig) -> Callable[[], None]:
        if missing := [entry["name"] for entry in self.signature if entry["name"] not in values]:
            raise ValueError(f"{self.kernel_name} was given no value for {', '.join(missing)}.")
        args = [
            _argument(each["name"], str(each["type"]), values[each["name"]])
            for each in self.signature
        ]
        gpu = _arrays.gpu_of(args)
        if gpu not in self._loaded:
            device = devices.device(gpu) if gpu else self._device_for_host_arrays()
            self._loaded[gpu] = device, device.load(self._hsaco)[self.kernel_name]
        device, kernel = self._loaded[gpu]
        stream = config.stream or None

        def launch() -> None:
            kernel.launch(config.grid, config.block, args, config.shared_bytes, stream=stream)
            if config.fence and _may_fence.get():
                device.synchronize(stream)

        return launch

    def _device_for_host_arrays(self) -> devices.Device:
        device = devices.device(self._device)
        chosen = self._device is not None or os.environ.get("ROCKE_DEVICE")
        if chosen or not device.emulated or self._hsaco[:4] != b"\x7fELF":
            return device
        return devices.device(f"emu:{analyze_hsaco(self._hsaco).arch}")

    def __repr__(self) -> str:
        return f"KernelLauncher({self.kernel_name!r})"


def _argument(name: str, kind: str, value: Any) -> Any:
    if kind.startswith("ptr") or kind == "tensormap":
        if not isinstance(value, (int, np.integer)):
            return value
        return _integer(name, "an address", value, 8) if value else None
    dtype = _arrays.numpy_dtype(_arrays.dtype_name(kind))
    try:
        if dtype.kind in "iu":
            return _integer(name, kind, operator.index(value), dtype.itemsize)
        return np.array(float(value), dtype).tobytes()
    except TypeError:
        raise TypeError(f"{name} is {kind}, but was given {value!r}.") from None


def _integer(name: str, kind: str, value: int | np.integer[Any], size: int) -> bytes:
    if not -(2 ** (8 * size - 1)) <= int(value) < 2 ** (8 * size):
        raise ValueError(f"{name} is {kind}, which cannot hold {value}.")
    return int(value).to_bytes(size, "little", signed=bool(value < 0))
