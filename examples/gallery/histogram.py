"""Adds to `counts` how often each of 0 to BINS - 1 occurs. A workgroup counts a span in LDS."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs("BLOCK SPAN", usual=[(2048, 32768), (4096, 65536), (1024, 16384), (4096, 16384)])


@rk.kernel(configs=CONFIGS)
def histogram(
    values: rk.Tensor1,
    counts: rk.Tensor1,
    BINS: rk.Const[int],
    BLOCK: rk.Const[int],
    SPAN: rk.Const[int],
):
    first, own = rk.grid(rk.cdiv(values.shape[0], SPAN)) * SPAN, rk.shared(BINS, rk.i32)
    own.store(rk.zeros(BINS, rk.i32))
    for start in range(first, min(first + SPAN, values.shape[0]), BLOCK):
        own.atomic_add(values.load(start, BLOCK, fill=-1), 1)  # what is outside is skipped
    counts.atomic_add(rk.arange(BINS), own.load())


def problem(draw, n=70001, bins=256):
    values = draw.integers(-2, bins + 2, n)
    return {"values": values, "counts": draw.output(bins, np.int32, fill=0), "BINS": bins}


def reference(values, BINS, **_):
    return {"counts": np.bincount(values[values >= 0])[:BINS]}


if __name__ == "__main__":
    check(globals())
