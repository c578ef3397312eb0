"""The gallery on a Hopper GPU.

Workers first compile every configuration into the caches on disk. One more then checks and times
them. It is replaced if a kernel faults or hangs, so that the other kernels still run.
"""

import os
import runpy
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from gallery_problems import (
    EXAMPLES,
    SIDES,
    Blank,
    Config,
    Example,
    Trial,
    configs_of,
    describe,
    error,
    launch_twin,
    problem,
    tolerance,
)

import rocke
from rocke._workers import Workers

ARCH, DEVICE = "sm_90a", "cuda:0"
PATIENCE_SECONDS = 30  # for one compile, check or timing
FINALISTS = 2  # of each side
# The sides draw different numbers, so each is held to the reference.
RANDOM = ("dropout",)
# Rounding decides whether a candidate right at the threshold is kept.
TOLERANCES = {"top_p": 0.25}
Call = Callable[[], object]


def precompile(name: str, side: str, config: Config, seed: int) -> None:
    arguments, _ = problem(name, ARCH, seed)
    with _alarm():
        if side == "Triton":
            from triton.backends.nvidia.driver import CudaLauncher
            from triton_driver import Driver, as_tensors

            # Some releases compile a launcher in C for each signature.
            Driver(ARCH, on_load=CudaLauncher).activate()
            launch_twin(name, as_tensors(arguments), config)
        else:
            for kernel in Example.named(name).build(arguments | config, ARCH):
                rocke.device(DEVICE).load(rocke.compile_kernel(kernel).hsaco)


def start() -> str:
    """Readies the process that measures, and names its GPU."""
    import torch
    import triton

    x = torch.zeros((64, 64), dtype=torch.bfloat16, device=DEVICE).normal_()
    error((x @ x).float(), x.float())
    triton.runtime.driver.active.get_current_target()
    return f"{rocke.device(DEVICE).product}, with Triton {triton.__version__}"


def measure(name: str, seed: int) -> list[Trial]:
    """Every configuration of both sides. The first that runs is the standard for the others."""
    import torch

    example = Example.named(name)
    on_host, draw = problem(name, ARCH, seed)
    arguments = {key: _uploaded(x, draw) for key, x in on_host.items()}
    before = {key: arguments[key].clone() for key in draw.output_names(on_host)}
    limits = {key: TOLERANCES.get(name, tolerance(on_host[key].dtype)) for key in before}
    standard: dict[str, Any] = {}

    def fault(call: Call) -> str:
        nonlocal standard
        for key, x in before.items():
            arguments[key].copy_(x)
        call()
        got = {key: arguments[key].to(torch.float32, copy=True) for key in before}
        if name in RANDOM:
            standard = example.reference(**arguments | got)
        errors = {key: error(x, (standard or got)[key]) for key, x in got.items()}
        wrong = [f"{key} is off by {e:.3g}" for key, e in errors.items() if not e <= limits[key]]
        if not standard and not wrong:
            standard = got
        return ", ".join(wrong)

    rivals = [
        (Trial("Triton", config), partial(launch_twin, name, arguments, config))
        for config in configs_of(name, "Triton", ARCH)
    ]
    rivals += [
        (Trial("rocke", config), partial(example.run, arguments | config))
        for config in configs_of(name, "rocke", ARCH)
    ]
    if name == "gemm":
        cublas = partial(torch.matmul, arguments["a"], arguments["b"], out=arguments["c"])
        rivals.insert(0, (Trial("cuBLAS", {}), cublas))
    return _race(rivals, fault)


def measure_tutorial(causal: bool) -> list[Trial]:
    """The tutorial's attention in each of its configurations, beside the library's."""
    import torch

    kernel = runpy.run_path(str(EXAMPLES / "tutorial" / "7_flash_attention.py"))["attention"]
    q, k, v, out = torch.randn((4, 2, 4096, 16, 128), device=DEVICE, dtype=torch.bfloat16)
    library = partial(rocke.ops.attention, q, k, v, causal=causal, out=out)
    library()
    standard = out.float()

    def fault(call: Call) -> str:
        out.fill_(torch.nan)
        call()
        off = error(out.float(), standard)
        return "" if off <= tolerance(np.dtype("bfloat16")) else f"out is off by {off:.3g}"

    tutorial = partial(kernel, q, k, v, out, 128**-0.5, DIM=128, CAUSAL=causal)
    rivals = [(Trial("rocke", config), partial(tutorial, **config)) for config in kernel.configs]
    return _race([(Trial("library", {}), library), *rivals], fault)


def _race(rivals: list[tuple[Trial, Call]], fault: Callable[[Call], str]) -> list[Trial]:
    """Times each right rival briefly, and then each side's quickest in turns."""
    import torch
    from gpu_timing import seconds_each

    for trial, call in rivals:
        try:
            with _alarm(), warnings.catch_warnings(record=True) as said:
                trial.failure = fault(call)
                trial.spills = any("spills" in str(each.message) for each in said)
                trial.wrong = bool(trial.failure)
                if not trial.wrong:
                    trial.seconds = seconds_each({"": call}, 2, 0.003)[""]
        except Exception as failure:
            trial.failure, trial.wrong = describe(failure), isinstance(failure, AssertionError)
            try:
                torch.cuda.synchronize()
            except Exception:  # the process has lost the GPU
                print(f"{trial.side} {trial.label}: {trial.failure}", file=sys.stderr, flush=True)
                os._exit(1)
    timed = sorted((r for r in rivals if r[0].seconds), key=lambda rival: rival[0].seconds)
    sides = {trial.side for trial, _ in timed}
    finals = [r for side in sides for r in [r for r in timed if r[0].side == side][:FINALISTS]]
    # The first rival sets the length of a round, so the slowest goes first.
    finals.sort(key=lambda rival: -rival[0].seconds)
    if finals:
        with _alarm():
            times = seconds_each({str(i): call for i, (_, call) in enumerate(finals)}, 7, 0.008)
        for trial, _ in timed:
            trial.screened = True
        for (trial, _), seconds in zip(finals, times.values()):
            trial.seconds, trial.screened = seconds, False
    return [trial for trial, _ in rivals]


def _uploaded(x: Any, draw: Blank) -> Any:
    """The array on the GPU, with the same strides. Random numbers are drawn there."""
    import torch

    if not isinstance(x, np.ndarray):
        return x
    if (distribution := draw.distribution(x)) is None:
        return torch.from_numpy(x).to(DEVICE)
    mean, deviation = distribution
    strides = [stride // x.itemsize for stride in x.strides]
    values = torch.empty_strided(x.shape, strides, device=DEVICE)
    values = values.normal_(mean, deviation) if deviation else values.fill_(mean)
    return values.to(getattr(torch, x.dtype.name))


@contextmanager
def _alarm() -> Iterator[None]:
    """Ends the process if the block takes too long. Nothing else stops a kernel that hangs."""
    signal.alarm(PATIENCE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


class Bench:
    """The process that measures. Entering it compiles the kernels."""

    def __init__(self, names: Sequence[str], seed: int, jobs: int) -> None:
        self._names, self._seed, self._jobs = names, seed, jobs
        self._worker = Workers(1)

    def __enter__(self) -> "Bench":
        os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(2**30))
        began, starting = time.perf_counter(), self._worker.submit(start)
        with Workers(self._jobs) as workers:
            # A failure here comes again, and is reported, when the configuration is measured.
            wait(
                workers.submit(precompile, name, side, config, self._seed)
                for side in SIDES
                for name in self._names
                for config in configs_of(name, side, ARCH)
            )
        self.gpu = starting.result()
        print(f"compiled in {time.perf_counter() - began:.0f} s", flush=True)
        return self

    def __exit__(self, *details: object) -> None:
        self._worker.__exit__(*details)

    def trials(self, function: Callable[..., list[Trial]], *args: Any) -> list[Trial]:
        future = self._worker.submit(function, *args)
        if failure := future.exception():
            return [Trial("either side", {}, failure=describe(failure))]
        return future.result()
