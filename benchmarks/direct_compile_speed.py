"""Time from a GEMM spec to its HSACO on the direct path, beside LLVM's and Triton's.

No side has a cache of kernels. Each has compiled the kernel once before, so start-up is left out.
The times are this process's CPU time, which other work on the machine does not add to.
The status is 1 if the direct path is under 20 times as fast as Triton on any tile.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from triton_peer import compile_like, shared_configs

import rocke
from rocke.catalogue.gemm import Gemm

ARCHES = ("gfx942", "gfx950", "gfx1151", "gfx1201")
ROUNDS = 3
TARGET_RATIO = 20


def milliseconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return 1e3 * (time.process_time() - start)


def ours(codegen: str, config: str, arch: str) -> None:
    kernel = Gemm(4096, 4096, 4096, config=config).kernel(arch)
    rocke.compile_kernel(kernel, codegen=codegen, cache=False)


def main() -> int:
    print(f"milliseconds, median of {ROUNDS}, measured on this CPU")
    print(f"{'target':8} {'tile':11} {'direct':>7} {'LLVM':>7} {'Triton':>7} {'ratio':>6}")
    ratios = []
    for arch in ARCHES:
        for config in shared_configs(arch):
            sides = partial(ours, "direct"), partial(ours, "llvm"), compile_like
            times = [
                [milliseconds(partial(f, config, arch)) for _ in range(ROUNDS + 1)] for f in sides
            ]
            direct, llvm, peer = (statistics.median(each[1:]) for each in times)
            ratios.append(peer / direct)
            tile = config.split()[0].removeprefix("tile=")
            print(f"{arch:8} {tile:11} {direct:7.1f} {llvm:7.1f} {peer:7.1f} {ratios[-1]:5.0f}x")
    print(f"least {min(ratios):.0f}x, geometric mean {statistics.geometric_mean(ratios):.0f}x")
    return int(min(ratios) < TARGET_RATIO)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_ALWAYS_COMPILE="1")
        sys.exit(main())
