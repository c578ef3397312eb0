"""Time from a GEMM spec to its HSACO, beside Triton's AMD back end on the same tiles.

Neither side has a cache. Each has compiled another kernel first, so start-up is left out.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import triton
from triton_peer import compile_like, shared_configs

import rocke
from rocke.catalogue.gemm import Gemm

ARCHES = ("gfx942", "gfx950", "gfx1151", "gfx1201")
ROUNDS = 5


def ours(config: str, arch: str) -> None:
    rocke.compile_kernel(Gemm(4096, 4096, 4096, config=config).kernel(arch), cache=False)


def ours_to_llvm(config: str, arch: str) -> None:
    rocke.lower_kernel_to_llvm(Gemm(4096, 4096, 4096, config=config).kernel(arch))


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    print(f"milliseconds, median of {ROUNDS}, measured on this CPU; Triton {triton.__version__}")
    print(f"{'target':8} {'tile':11} {'to LLVM':>8} {'rocke':>7} {'Triton':>7} {'ratio':>6}")
    means = []
    for arch in ARCHES:
        ratios = []
        for config in shared_configs(arch):
            sides = [partial(f, config, arch) for f in (ours_to_llvm, ours, compile_like)]
            rounds = [[milliseconds(side) for side in sides] for _ in range(ROUNDS + 1)][1:]
            text, own, peer = map(statistics.median, zip(*rounds))
            ratios.append(peer / own)
            tile = config.split()[0].removeprefix("tile=")
            print(f"{arch:8} {tile:11} {text:8.2f} {own:7.1f} {peer:7.1f} {peer / own:5.1f}x")
        means.append(statistics.geometric_mean(ratios))
    print(f"geometric mean over the targets: {statistics.geometric_mean(means):.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_CACHE_DIR=folder, TRITON_ALWAYS_COMPILE="1")
        main()
