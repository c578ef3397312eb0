"""Compiles kernels side by side, into rocke's cache and the driver's, ahead of the timing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import rocke
from rocke import _native
from rocke._workers import Workers

ARCH, DEVICE = "sm_90a", "cuda:0"


def _compile(call: str, config: str, step: int) -> None:
    kernel = _native.plan_text(call, ARCH, config).kernels[step]
    rocke.device(DEVICE).load(rocke.compile_kernel(kernel, arch=ARCH).hsaco)


@contextmanager
def compiling(calls: Iterable[tuple[str, str]]) -> Iterator[Workers]:
    """Takes calls in text with their configurations. Leaving the block waits for the kernels."""
    with Workers(os.cpu_count() or 1) as workers:
        started = {}
        for call, config in calls:
            for step, spec in enumerate(_native.plan_text(call, ARCH, config).specs):
                if spec not in started:
                    started[spec] = workers.submit(_compile, call, config, step)
        yield workers
        for each in started.values():
            # The same error comes again where the kernel is run, and is reported there.
            with suppress(ValueError, rocke.CompileError):
                each.result()
