"""Attention's forward pass at D=128 beside Triton's best, in the time model. No GPU is needed.

The status is 1 if rocke spills, has a bank conflict, or takes more than 0.8 of Triton's cycles.
"""

import argparse
import sys
from functools import partial

import ml_dtypes
import numpy as np
import triton
import triton_modelled
from modelled_rows import HEADING, row

import rocke
from rocke.profiling import Profile

HEADS, LENGTH, DIM = 64, 8192, 128
FLOPS = 4 * HEADS * LENGTH**2 * DIM
TARGET = 0.8
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
ORDERS = [(8,), (1,)]  # the dies that Triton's workgroups are regrouped for


def model_triton(arch: str, arrays: list[np.ndarray]) -> list[tuple[str, Profile]]:
    model = partial(triton_modelled.model_flash, arch, arrays)
    return triton_modelled.ranked(model, triton_modelled.flash_settings(arch), ORDERS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=("gfx942", "gfx950"), action="append")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--config", help="rocke's, in place of the dispatcher's")
    options = parser.parse_args()

    met = True
    # The model takes scores to be equal, so rocke rescales its sums only on the first step.
    arrays = [np.zeros((HEADS, LENGTH, 1, DIM), DTYPES[options.dtype]) for _ in range(4)]
    print(f"{options.dtype}, {HEADS} heads of {LENGTH} tokens. Triton {triton.__version__}.")
    for arch in options.arch or ("gfx942", "gfx950"):
        keywords = {"out": arrays[3], "config": options.config, "device": f"emu:{arch}"}
        run = partial(rocke.ops.attention, *arrays[:3], **keywords)
        (ours,) = rocke.profile(run, partial=True)
        print(f"\n{ours.evidence}\n{HEADING}")
        print(f"{row(ours, FLOPS)}  rocke {rocke.ops.explain(run).config}", flush=True)
        theirs = model_triton(arch, arrays)
        label, best = theirs[0]
        print(f"{row(best, FLOPS)}  {label}")
        cycles = ours.cycles / min(profile.cycles for _, profile in theirs)
        speed = f"{best.seconds / ours.seconds:.2f} times the speed of the best of {len(theirs)}"
        print(f"{speed}, and {cycles:.2f} of the fewest cycles")
        met = met and ours.spills == 0 and ours.loop.bank_conflicts == 0 and cycles <= TARGET
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
