"""Time from a GEMM spec to its HSACO on the direct path, beside LLVM's and Triton's.

No side has a cache of kernels. Each has compiled another kernel first, so start-up is left out.
The status is 1 if the direct path is under 20 times as fast as Triton on any tile.
"""

import os
import statistics
import sys
import tempfile
from functools import partial

from compile_speed import ARCHES, ROUNDS, milliseconds
from triton_peer import compile_like

import rocke
from rocke.cli.families.gemm import Gemm

TARGET_RATIO = 20


def ours(codegen: str, config: str, arch: str) -> None:
    rocke.compile_kernel(Gemm(4096, 4096, 4096, config=config).kernel(arch), codegen=codegen)


def main() -> int:
    print(f"milliseconds, median of {ROUNDS}, measured on this CPU")
    print(f"{'target':8} {'tile':11} {'direct':>7} {'LLVM':>7} {'Triton':>7} {'ratio':>6}")
    ratios = []
    for arch in ARCHES:
        for config in rocke.ops.gemm_configs(arch):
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
