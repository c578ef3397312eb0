"""rocke's GEMM beside Triton's best, in the time model. No GPU is needed.

Triton is cross-compiled over a grid of configurations, and its best is the quickest. The status is
1 if rocke's 256x256 tile has a bank conflict in its main loop or uses the matrix unit less than
95% of the time.
"""

import argparse
import sys
from functools import partial
from itertools import product

import numpy as np
import triton
import triton_modelled
from modelled_rows import HEADING, main_launch, row

import rocke
from rocke.profiling import Profile

M = N = K = 8192
FLOPS = 2 * M * N * K
TARGET_USE = 0.95
# The dies that Triton's workgroups are regrouped for, and the rows of tiles in a band.
ORDERS = list(product((8, 1), (4, 8, 1)))


def operands() -> list[np.ndarray]:
    """The model does not depend on the values."""
    return [np.zeros(shape, np.float16) for shape in ((M, K), (N, K), (M, N))]


def model_rocke(arch: str, config: str | None = None) -> Profile:
    a, b, c = operands()
    launches = rocke.profile(
        lambda: rocke.ops.gemm(a, b.T, out=c, config=config, device=f"emu:{arch}"), partial=True
    )
    return main_launch(launches)


def model_triton(arch: str) -> list[tuple[str, Profile]]:
    model = partial(triton_modelled.model_matmul, arch, operands())
    return triton_modelled.ranked(model, triton_modelled.matmul_settings(arch), ORDERS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=("gfx942", "gfx950"), action="append")
    parser.add_argument("--all", action="store_true", help="show every configuration of Triton's")
    options = parser.parse_args()

    met = True
    print(f"fp16 {M}x{N}x{K}. Triton {triton.__version__}.")
    for arch in options.arch or ("gfx942", "gfx950"):
        config = rocke.ops.gemm_configs(arch)[0]
        ours = model_rocke(arch, config)
        print(f"\n{ours.evidence}\n{HEADING}\n{row(ours, FLOPS)}  rocke {config}", flush=True)
        met = met and ours.loop.matrix_use >= TARGET_USE and ours.loop.bank_conflicts == 0

        a, b, c = operands()
        chosen = rocke.ops.explain(rocke.ops.gemm, a, b.T, out=c, arch=arch).config
        if chosen != config:
            ours = model_rocke(arch)
            print(f"{row(ours, FLOPS)}  rocke's dispatcher: {chosen}", flush=True)

        theirs = model_triton(arch)
        for label, profile in theirs if options.all else theirs[:1]:
            print(f"{row(profile, FLOPS)}  {label}")
        ratio = theirs[0][1].seconds / ours.seconds
        print(f"{ratio:.2f} times the speed of the best of {len(theirs)} that fit in LDS")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
