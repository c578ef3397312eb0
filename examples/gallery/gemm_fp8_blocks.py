"""c = a @ w.T in fp8, with a scale for each 1x128 block of a and each 128x128 block of w."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

BLOCK = 128
CONFIGS = Configs(
    "TM TN PERSISTENT",
    hopper=[(128, 128, True), (128, 128, False), (192, 128, True), (64, 128, False)],
    cdna=[(256, 128, False), (128, 128, False), (192, 128, False), (64, 128, False)],
    rdna=[(128, 128, False), (128, 64, False), (64, 128, False), (64, 64, False)],
)


@rk.kernel(configs=CONFIGS)
def gemm_fp8_blocks(
    a: rk.Tensor2,  # [m, k]
    a_scales: rk.Tensor2,  # [m, k / 128]
    w: rk.Tensor2,  # [n, k]
    w_scales: rk.Tensor2,  # [n / 128, k / 128]
    c: rk.Tensor2,
    TM: rk.Const[int],
    TN: rk.Const[int],  # divides 128
    PERSISTENT: rk.Const[bool],
):
    for row, column in rk.tiles(c.shape, (TM, TN), persistent=PERSISTENT):
        sums = rk.zeros((TM, TN))
        for step in range(a_scales.shape[1]):
            scales = a_scales.load((row, step), (TM, 1)) * w_scales[column // BLOCK, step]
            left = a.load((row, step * BLOCK), (TM, BLOCK))
            sums = rk.fma(left @ w.load((column, step * BLOCK), (TN, BLOCK)).T, scales, sums)
        c.store((row, column), sums)


def problem(draw, m=70, n=136, k=304):
    steps, across = -(-k // BLOCK), -(-n // BLOCK)
    return {
        "a": draw.normal((m, k), draw.fp8),
        "a_scales": draw.normal((steps, m), np.float32, 0.2, 1).T,
        "w": draw.normal((n, k), draw.fp8),
        "w_scales": draw.normal((across, steps), np.float32, 0.2, 1),
        "c": draw.output((m, n)),
    }


def reference(a, a_scales, w, w_scales, **_):
    n, k = w.shape
    a = a * a_scales.repeat(BLOCK, 1)[:, :k]
    return {"c": a @ (w * w_scales.repeat(BLOCK, 0).repeat(BLOCK, 1)[:n, :k]).T}


if __name__ == "__main__":
    check(globals())
