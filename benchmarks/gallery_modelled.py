"""The gallery with no GPU: modelled times, cold compile times, and the twins on the emulator."""

import os
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import triton
from gallery_problems import (
    SIDES,
    Config,
    Draw,
    Example,
    Trial,
    configs_of,
    describe,
    launch_twin,
    problem,
)
from triton_driver import Driver, as_tensors

import rocke
from rocke._workers import Workers


def model(name: str, side: str, config: Config, arch: str, seed: int) -> Trial:
    arguments, _ = problem(name, arch, seed)
    emulator = rocke.open_emulator(arch, sanitize=False)
    if side == "Triton":
        Driver(arch, emulator).activate()
        work = partial(launch_twin, name, as_tensors(arguments), config)
    else:
        work = partial(Example.named(name).run, arguments | config, emulator)
    with warnings.catch_warnings(record=True):  # the table marks the kernels that spill
        profiles = rocke.profile(work, partial=True)
    seconds, spills = sum(each.seconds for each in profiles), any(each.spills for each in profiles)
    doubt = next((each.doubt for each in profiles if each.doubt), "")
    return Trial(side, config, seconds, spills=spills, doubt=doubt)


def modelled(names: Sequence[str], arch: str, seed: int, jobs: int) -> Iterator[list[Trial]]:
    """Each kernel's trials, in the order of the names."""
    with Workers(jobs) as workers:
        started = [
            [
                (side, config, workers.submit(model, name, side, config, arch, seed))
                for side in SIDES
                for config in configs_of(name, side, arch)
            ]
            for name in names
        ]
        for own in started:
            yield [
                Trial(side, config, failure=describe(failure))
                if (failure := future.exception())
                else future.result()
                for side, config, future in own
            ]


def compile_cold(name: str, side: str, config: Config, arch: str, seed: int) -> Trial:
    """From Python to machine code. On Hopper that includes ptxas, the same for both sides."""
    arguments, _ = problem(name, arch, seed)
    Driver(arch).activate()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        start = time.perf_counter()
        try:
            if side == "Triton":
                launch_twin(name, as_tensors(arguments), config)
            else:
                for kernel in Example.named(name).build(arguments | config, arch):
                    binary = rocke.compile_kernel(kernel, cache=False).hsaco
                    if arch == "sm_90a":
                        _assemble(binary, Path(folder))
        except Exception as failure:
            return Trial(side, config, failure=describe(failure))
        return Trial(side, config, time.perf_counter() - start)


def _assemble(ptx: bytes, folder: Path) -> None:
    (folder / "kernel.ptx").write_bytes(ptx.rstrip(b"\0"))
    command = [triton.knobs.nvidia.ptxas.path, "--gpu-name=sm_90a", "kernel.ptx"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def compiled(names: Sequence[str], arch: str, seed: int) -> Iterator[list[Trial]]:
    """The first configuration of each. Both sides compile another first, to leave out start-up."""
    for side in SIDES:
        compile_cold("softmax", side, configs_of("softmax", side, arch)[-1], arch, seed)
    for name in names:
        yield [compile_cold(name, s, configs_of(name, s, arch)[0], arch, seed) for s in SIDES]


def twin_fault(name: str, arch: str) -> str:
    """What is wrong with a twin's first configuration, on the example's own small problem."""
    example = Example.named(name)
    arguments = example.problem(Draw(arch))
    Driver(arch, None if arch == "sm_90a" else rocke.open_emulator(arch, sanitize=False)).activate()
    try:
        launch_twin(name, as_tensors(arguments), configs_of(name, "Triton", arch)[0])
        wrong = arch != "sm_90a" and example.wrong_outputs(arguments)
    except Exception as failure:
        return describe(failure)
    return f"wrong by {wrong}" if wrong else ""
