"""The tutorial's Python GEMM beside the library's: measured on a GPU, or else modelled on CDNA.

The status is 1 if the Python kernel is more than 5% slower anywhere.
"""

import argparse
import runpy
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import rocke

EXAMPLE = Path(__file__).parent.parent / "examples" / "tutorial" / "5_fast_gemm.py"
GEMM = runpy.run_path(str(EXAMPLE))["gemm"]
SIZES = (4096, 8192)


def modelled() -> Iterator[tuple[str, float, float]]:
    for arch in ("gfx942", "gfx950"):
        for size in SIZES:
            a, b, c = (np.zeros((size, size), np.float16) for _ in range(3))
            calls = partial(GEMM, a, b.T, c), partial(rocke.ops.gemm, a, b.T, out=c)
            python, library = (
                sum(
                    p.seconds
                    for p in rocke.profile(partial(call, device=f"emu:{arch}"), partial=True)
                )
                for call in calls
            )
            yield f"fp16 {size}³, modelled for {arch}", python, library


def measured() -> Iterator[tuple[str, float, float]]:
    import torch
    from gpu_timing import seconds_each

    for size in SIZES:
        a, b, c = torch.randn((3, size, size), device="cuda", dtype=torch.bfloat16)
        GEMM(a, b.T, c)
        torch.testing.assert_close(c, rocke.ops.gemm(a, b.T))
        times = seconds_each(
            {"python": partial(GEMM, a, b.T, c), "library": partial(rocke.ops.gemm, a, b.T, out=c)}
        )
        label = f"bf16 {size}³, measured on {torch.cuda.get_device_name()}"
        yield label, times["python"], times["library"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="measure, through PyTorch")
    met = True
    for label, python, library in measured() if parser.parse_args().gpu else modelled():
        print(f"{label}: {python * 1e6:.0f} µs, {python / library:.3f} of the library's time")
        met = met and python <= 1.05 * library
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
