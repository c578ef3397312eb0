"""c[rows] = a[rows] @ w[group].T, where a group's rows go from its offset to the next.

The host does not know the groups' sizes, so it launches enough blocks of rows for any.
"""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "TM TN TK",
    hopper=[(128, 256, 64), (256, 128, 64), (192, 192, 64), (128, 128, 64)],
    cdna=[(256, 256, 64), (256, 128, 64), (128, 256, 64), (128, 128, 64)],
    rdna=[(128, 128, 32), (128, 256, 32), (256, 128, 32), (128, 128, 64)],
)


@rk.kernel(configs=CONFIGS)
def gemm_grouped(
    a: rk.Tensor2,
    w: rk.Tensor3,
    offsets: rk.Tensor1,
    c: rk.Tensor2,
    TM: rk.Const[int],
    TN: rk.Const[int],
    TK: rk.Const[int],
):
    groups, n, depth = w.shape
    for block, column in rk.tiles((a.shape[0] // TM + groups, n), (1, TN)):
        group, row, end, before = 0, 0, 0, 0
        for each in range(groups):
            first, last = offsets[each], offsets[each + 1]
            if before <= block:
                group, row, end = each, first + (block - before) * TM, last
            before += rk.cdiv(last - first, TM)
        sums = rk.zeros((TM, TN))
        for k in range(0, depth if row < end else 0, TK):
            sums = rk.mma(a.load((row, k), (TM, TK)), w[group].load((column, k), (TN, TK)).T, sums)
        c[:end].store((row, column), sums)


def problem(draw, m=300, n=72, k=136, groups=4):
    ends = np.sort(draw.integers(0, m, groups - 1))
    ends[0] = 0  # an empty group
    return {
        "a": draw.normal((m, k)),
        "w": draw.normal((groups, n, k)),
        "offsets": np.array([0, *ends, m], np.int32),
        "c": draw.output((m, n)),
    }


def reference(a, w, offsets, **_):
    return {"c": np.concatenate([x @ y.T for x, y in zip(np.split(a, offsets[1:-1]), w)])}


if __name__ == "__main__":
    check(globals())
