"""Tunes one problem on one device. This is what an executor's worker runs."""

import math
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import rocke
from rocke import _native, devices, profiling, timing
from rocke._arrays import Call, as_tensor
from rocke._files import locked
from rocke._invoke import invoke, operation
from rocke._lazy import cached_property
from rocke._native import Device, Tensor
from rocke.catalogue import Problem
from rocke.tuning import _compare
from rocke.tuning._kernels import KernelCall
from rocke.tuning._problems import Saved, Tunable, host_arrays

_MOST_COST_RATIO = 2.5
# After each stage's rounds, only those this close to the best go on.
_STAGES = ((2, 1.25), (4, 1.06), (10, 0))
# A float64 reference beyond these takes the host longer than the whole search.
_REFERENCE_FLOPS, _REFERENCE_ELEMENTS = 2**32, 2**23
_REFUSALS = (ValueError, TypeError, rocke.CompileError, rocke.KernelFault)


def describe(name: str | Device | None) -> dict[str, Any]:
    device = devices.device(name)
    label = device.name if device.emulated else device.product
    if device.emulated and profiling.evidence(device).endswith("uncalibrated"):
        label += " (uncalibrated)"
    return {
        "arch": device.arch,
        "compute_units": device.compute_units,
        "device": label,
        "evidence": "modelled" if device.emulated else "measured",
    }


def trial(
    problem: Tunable | KernelCall,
    name: str | Device | None,
    most: int,
    extra: Sequence[str],
    check: bool = True,
) -> dict[str, Any]:
    """The record of the `most` first candidates, and of the configurations in `extra`."""
    device = devices.device(name)
    bench = _Bench(problem, device, check)
    if not bench.plan.specs:
        raise ValueError("its result is empty, so there is nothing to tune.")
    configs = list(dict.fromkeys([*bench.candidates(most), *extra]))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = dict(zip(configs, pool.map(bench.compile, configs)))
    with _alone_on(device):
        for config in configs:
            failures[config] = failures[config] or bench.check(config)
        times = bench.time([config for config in configs if not failures[config]])
    if not times:
        raise ValueError(
            f"no candidate has a time: {next(iter(failures.values()), 'none can run')}"
        )
    results: list[tuple[str, Any]] = sorted(times.items(), key=lambda item: item[1])
    results += [item for item in failures.items() if item[1]]
    return describe(name) | {"call": bench.plan.tuning_call, "results": results}


class _Bench:
    """A problem's tensors on the device, and the result that candidates must agree with."""

    def __init__(self, problem: Tunable | KernelCall, device: Device, compares: bool) -> None:
        self._problem, self._device, self._compares = problem, device, compares
        self._options = problem.options()
        if isinstance(problem, KernelCall):
            self._op, self._tensors = problem.operation, problem.tensors(device)
            self._host: dict[str, Any] = {}
            self.plan = problem.plan(device.arch, device)
        else:
            self._op = operation(problem.op)
            self._host, self.plan = host_arrays(problem, device)
            self._tensors = {name: device.upload(array) for name, array in self._host.items()}
        self._written = set(self.plan.written)  # by any candidate that has been compiled
        self._has_expected = False
        self._modelled: dict[str, float] = {}

    def candidates(self, most: int) -> list[str]:
        if isinstance(self._problem, KernelCall):
            return [each.config for each in self.plan.candidates[:most]]
        device = self._device
        ranked = _native.candidate_features(self.plan.call, device.arch, device.compute_units, most)
        return [config for config, seen in ranked if seen["cost_over_least"] <= _MOST_COST_RATIO]

    @cached_property
    def _before(self) -> dict[str, Tensor]:
        return self._copies_of_written()

    @cached_property
    def _expected(self) -> dict[str, Tensor]:
        return self._copies_of_written()

    def _copies_of_written(self) -> dict[str, Tensor]:
        device, names = self._device, sorted(self._written)
        if isinstance(self._problem, KernelCall):
            return self._problem.tensors(device, names)
        if device.emulated:  # where uploading makes no copy
            return {n: as_tensor(Saved.of(self._tensors[n], device).array(), n) for n in names}
        return {name: device.upload(self._host[name]) for name in names}

    def _run(self, config: str) -> None:
        invoke(self._op, self._tensors | self._options, self._device, config)

    def _restore(self) -> None:
        for name, before in self._before.items():
            _compare.copy(self._device, before, self._tensors[name])

    def compile(self, config: str) -> str:
        """Why it cannot be compiled, or nothing."""
        call = Call(self._device, **self._tensors)
        try:
            request = self._op.request(call.tensors, self._options, config, "llvm")
            request.prepare(self._device)
        except _REFUSALS as error:
            return _first_line(error)
        request.take_scratch()  # a candidate that spills is only slow, which its time shows
        self._written.update(request.written)
        return ""

    def check(self, config: str) -> str:
        """Why its result is wrong, or nothing. The first that is right becomes the standard."""
        device = self._device
        self._restore()
        try:
            self._modelled[config] = device.time(partial(self._run, config))
        except _REFUSALS as error:
            return _first_line(error)
        if not self._compares:
            return ""
        if self._has_expected:
            inputs = [t.dtype for name, t in self._tensors.items() if name not in self._written]
            for name, expected in self._expected.items():
                off = _compare.difference(device, self._tensors[name], expected, inputs)
                if off > 1:
                    return f"its {name} was off by {off:.3g} times what rounding explains"
            return ""
        if not (off := self._error_against_float64()) <= 1:
            return f"its error against float64 was {off:.3g} times what rounding allows"
        for name, expected in self._expected.items():
            _compare.copy(device, self._tensors[name], expected)
        self._has_expected = True
        return ""

    def _error_against_float64(self) -> float:
        large = max((array.size for array in self._host.values()), default=0) > _REFERENCE_ELEMENTS
        if not isinstance(self._problem, Problem) or large or self.plan.flops > _REFERENCE_FLOPS:
            return 0
        results = {name: Saved.of(self._tensors[name], self._device) for name in self._expected}
        return self._problem.error(self._host | {n: each.array() for n, each in results.items()})

    def time(self, configs: list[str]) -> dict[str, float]:
        if self._device.emulated:
            return {config: _rounded(self._modelled[config]) for config in configs}
        samples: dict[str, list[float]] = {config: [] for config in configs}
        times = {}
        # A user's kernel may count on what it finds in its tensors, such as a lock that is free.
        reset = self._restore if isinstance(self._problem, KernelCall) else None
        for rounds, margin in _STAGES:
            rivals = {config: partial(self._run, config) for config in configs}
            timed = timing.in_turns(self._device, rivals, rounds, reset=reset)
            for config, more in timed.items():
                samples[config] += more
                times[config] = _rounded(statistics.median_low(samples[config]))
            best = min(times.values(), default=math.inf)
            configs = [config for config in times if times[config] <= best * margin]
        return times


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


@contextmanager
def _alone_on(device: Device) -> Iterator[None]:
    """Workers that share a GPU compile side by side, but take turns to time."""
    if device.emulated:
        yield
        return
    path = Path(tempfile.gettempdir(), f"rocke-tuning-{os.getuid()}-{device.name}.lock")
    with locked(path, os.O_NOFOLLOW, 0o600):
        yield
