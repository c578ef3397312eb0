"""Functions of fixed tensors that are captured once and then replayed."""

import gc
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from rocke._arrays import Call, dtype_name, torch_dtype
from rocke._invoke import Invocation, handled_by

_capturing = threading.Lock()


class Graphs:
    """Captures steps that never run at once, and so can share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alive: WeakSet[Any] = WeakSet()

    def make(self, functions: Iterable[Callable[[], None]]) -> list[Callable[[], None]]:
        """A way to run each function. None of them has run, but all their kernels are compiled."""
        functions = list(functions)
        _compile(functions)
        return functions if self._device.type == "cpu" else list(map(self._capture, functions))

    def _capture(self, function: Callable[[], None]) -> Callable[[], None]:
        # torch.cuda.graph would collect garbage and empty the allocator's cache, which is slow.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._alive), None)
        with _capturing, torch.cuda.stream(_capture_stream(self._device)):
            collecting = gc.isenabled()
            gc.disable()  # a graph must not be destroyed during a capture
            try:
                graph.capture_begin(other and other.pool(), capture_error_mode="relaxed")
                try:
                    function()
                finally:
                    graph.capture_end()
            finally:
                if collecting:
                    gc.enable()
        self._alive.add(graph)
        return graph.replay  # type: ignore[no-any-return]


@cache
def _capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _compile(functions: list[Callable[[], None]]) -> None:
    """Runs the functions with each of rocke's ops giving zeros, while threads compile those ops.

    PyTorch's own ops do run, which loads their kernels and libraries before any capture.
    """
    jobs: dict[tuple[str, str | None], Future[Any]] = {}
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as threads:

        def compile_only(asked: Invocation) -> dict[str, Tensor]:
            op, call = asked.operation, Call(asked.device, **asked.arrays)
            request = op.request(call.tensors, asked.options, asked.config, asked.codegen)
            if (key := (request.call, asked.config)) not in jobs:
                jobs[key] = threads.submit(request.prepare, call.device)
            if all(port.role != "output" or port.name in asked.arrays for port in op.ports):
                return {}
            forms = [(n, list(t.shape), dtype_name(t.dtype)) for n, t in asked.arrays.items()]
            like = next(iter(asked.arrays.values()))
            return {
                name: like.new_zeros(shape, dtype=torch_dtype(dtype))
                for name, shape, dtype in op.check(forms, asked.options)
            }

        with handled_by(compile_only):
            for function in functions:
                function()
        for job in jobs.values():
            job.result()
