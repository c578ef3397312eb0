"""c = a @ b. The compiler stages and pipelines the loop's loads."""

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "TM TN TK PERSISTENT",
    hopper=[
        (128, 256, 64, True),
        (128, 208, 64, True),
        (192, 128, 64, True),
        (128, 128, 64, True),
    ],
    cdna=[
        (256, 256, 64, False),
        (256, 224, 64, False),
        (256, 128, 64, False),
        (128, 128, 64, False),
    ],
    cdna4=[
        (256, 256, 64, False),
        (256, 256, 32, False),
        (256, 128, 64, False),
        (128, 256, 64, False),
    ],
    rdna=[
        (128, 128, 32, False),
        (128, 256, 32, False),
        (256, 128, 32, False),
        (128, 128, 64, False),
    ],
)


@rk.kernel(configs=CONFIGS)
def gemm(
    a: rk.Tensor2,
    b: rk.Tensor2,
    c: rk.Tensor2,
    TM: rk.Const[int],
    TN: rk.Const[int],
    TK: rk.Const[int],
    PERSISTENT: rk.Const[bool],
):
    for row, column in rk.tiles(c.shape, (TM, TN), persistent=PERSISTENT):
        sums = rk.zeros((TM, TN))
        for k in range(0, a.shape[1], TK):
            sums = rk.mma(a.load((row, k), (TM, TK)), b.load((k, column), (TK, TN)), sums)
        c.store((row, column), sums)


def problem(draw, m=150, n=136, k=200):
    return {"a": draw.normal((m, k)), "b": draw.normal((n, k)).T, "c": draw.output((m, n))}


def reference(a, b, **_):
    return {"c": a @ b}


if __name__ == "__main__":
    check(globals())
