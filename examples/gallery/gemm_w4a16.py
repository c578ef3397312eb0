"""c = a @ w.T for a few rows of a, with 4-bit weights that have a scale for each 128.

The kernel computes c.T, so that the unpacked weights are the left operand, which every target
takes from registers.
"""

import numpy as np

import rocke.lang as rk
from support import Configs, check

GROUP = 128
CONFIGS = Configs(
    "TM TN TK",
    hopper=[(64, 128, 128), (64, 64, 128), (64, 128, 64), (64, 64, 64)],
    usual=[(64, 64, 128), (64, 128, 128), (64, 128, 64), (64, 64, 64)],
)


@rk.kernel(configs=CONFIGS)
def gemm_w4a16(
    a: rk.Tensor2,  # [m, k]
    packed: rk.Tensor[
        2
    ],  # [n, k / 2] bytes, each with two weights plus 8, the first in its low bits
    scales: rk.Tensor2,  # [n, k / 128]
    c: rk.Tensor2,
    TM: rk.Const[int],
    TN: rk.Const[int],
    TK: rk.Const[int],  # divides 128
):
    for row, column in rk.tiles(c.shape, (TM, TN)):
        sums = rk.zeros((TN, TM))
        for k in range(0, a.shape[1], TK):
            pairs = packed.load((column, k // 2), (TN, TK // 2))
            codes = rk.stack((pairs & 15, pairs >> 4), axis=2).reshape((TN, TK))
            weights = (codes.to(a.dtype) - 8) * scales.load((column, k // GROUP), (TN, 1))
            sums = rk.mma(weights, a.load((row, k), (TM, TK)).T, sums)
        c.store((row, column), sums.T)


def problem(draw, m=21, n=136, k=352):
    return {
        "a": draw.normal((m, k), np.float16),
        "packed": draw.integers(0, 256, (n, k // 2), np.uint8),
        "scales": draw.normal((-(-k // GROUP), n), np.float16, 0.01, 0.05).T,
        "c": draw.output((m, n), np.float16),
    }


def reference(a, packed, scales, **_):
    codes = np.stack((packed & 15, packed >> 4), axis=2).reshape(len(packed), -1)
    return {"c": a @ ((codes - 8.0) * scales.repeat(GROUP, 1)[:, : a.shape[1]]).T}


if __name__ == "__main__":
    check(globals())
