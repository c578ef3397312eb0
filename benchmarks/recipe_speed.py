"""What serving a kernel costs before the compiler: lowering, a recipe's size, and a bundle's index.

Times are of the CPU, so a busy machine disturbs them less. Triton has no cache, and has compiled
once before it is timed.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import triton
from triton_peer import compile_like

from rocke import recipes
from rocke.catalogue.gemm import Gemm

CONFIGS = {
    "gfx942": "tile=128x128x32 waves=2x2 atom=32x32x8",
    "gfx950": "tile=128x128x32 waves=2x2 atom=32x32x16",
    "gfx1151": "tile=128x128x32 waves=2x2 atom=16x16x16",
    "gfx1201": "tile=128x128x32 waves=2x2 atom=16x16x16",
}


def milliseconds(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.process_time()
        work()
        times.append(1e3 * (time.process_time() - start))
    return statistics.median(times[1:])


def lower(file: bytes) -> str:
    return recipes.load(file).lower()


def find(path: Path, key: str) -> object:
    return recipes.Bundle(path)[key]


def main(folder: Path) -> None:
    print(f"fp16 128x128x32 GEMM; medians, measured on this CPU; Triton {triton.__version__}")
    print(f"{'target':8} {'recipe':>8} {'to LLVM IR':>11} {'Triton':>9} {'share':>6}")
    for arch, config in CONFIGS.items():
        recipe = recipes.Recipe.of(Gemm(4096, 4096, 4096, config=config).plan(arch))
        file = recipe.to_cbor()
        ours = milliseconds(partial(lower, file), 51)
        peer = milliseconds(partial(compile_like, config, arch), 3)
        print(f"{arch:8} {len(file):6} B {ours:8.2f} ms {peer:6.0f} ms {ours / peer:6.2%}")

    entry = recipes.FinishedKernel.of(recipes.Recipe.of_spec("zero", "").build())
    for count in (10, 10_000):
        path = folder / f"{count}.cbor"
        recipes.Bundle.create(path, {f"kernel {i}": entry for i in range(count)})
        took = 1e3 * milliseconds(partial(find, path, f"kernel {count * 7 // 10}"), 201)
        print(f"open a bundle of {count} and read one entry: {took:.0f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TRITON_CACHE_DIR=scratch, TRITON_ALWAYS_COMPILE="1")
        main(Path(scratch))
