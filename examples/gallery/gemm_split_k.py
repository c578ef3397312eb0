"""c += a @ w.T for a small c and a long k. Several workgroups add their parts of each tile."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "TM TN TK PARTS",
    hopper=[(128, 128, 64, 8), (128, 128, 64, 16), (128, 256, 64, 16), (128, 64, 64, 4)],
    cdna=[(128, 128, 64, 16), (128, 128, 64, 32), (256, 128, 64, 32), (128, 64, 64, 8)],
    rdna=[(128, 128, 32, 8), (128, 128, 32, 4), (128, 128, 64, 4), (128, 64, 32, 4)],
)


@rk.kernel(configs=CONFIGS)
def gemm_split_k(
    a: rk.Tensor2,
    w: rk.Tensor2,
    c: rk.Tensor2,
    TM: rk.Const[int],
    TN: rk.Const[int],
    TK: rk.Const[int],
    PARTS: rk.Const[int],
):
    i, j, part = rk.grid(rk.cdiv(c.shape[0], TM), rk.cdiv(c.shape[1], TN), PARTS)
    share = rk.cdiv(a.shape[1], PARTS * TK) * TK
    sums = rk.zeros((TM, TN))
    for k in range(part * share, min((part + 1) * share, a.shape[1]), TK):
        sums = rk.mma(a.load((i * TM, k), (TM, TK)), w.load((j * TN, k), (TN, TK)).T, sums)
    c.atomic_add((i * TM + rk.arange(TM)[:, None], j * TN + rk.arange(TN)), sums)


def problem(draw, m=40, n=72, k=1096):
    a, w = draw.normal((m, k)), draw.normal((n, k))
    return {"a": a, "w": w, "c": draw.output((m, n), np.float32, fill=0)}


def reference(a, w, **_):
    return {"c": a @ w.T}


if __name__ == "__main__":
    check(globals())
