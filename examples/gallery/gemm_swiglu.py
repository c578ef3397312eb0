"""out = silu(x @ gate.T) * (x @ up.T): two products that share their left operand."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "TM TN TK PERSISTENT",
    hopper=[(128, 128, 64, True), (128, 128, 64, False), (256, 64, 64, True), (128, 64, 64, True)],
    cdna=[(256, 128, 64, False), (128, 128, 64, False), (256, 64, 64, False), (128, 64, 64, False)],
    rdna=[(128, 64, 32, False), (128, 128, 32, False), (256, 64, 32, False), (128, 64, 64, False)],
)


@rk.kernel(configs=CONFIGS)
def gemm_swiglu(
    x: rk.Tensor2,
    gate: rk.Tensor2,
    up: rk.Tensor2,
    out: rk.Tensor2,
    TM: rk.Const[int],
    TN: rk.Const[int],
    TK: rk.Const[int],
    PERSISTENT: rk.Const[bool],
):
    for row, column in rk.tiles(out.shape, (TM, TN), persistent=PERSISTENT):
        gates, ups = rk.zeros((TM, TN)), rk.zeros((TM, TN))
        for k in range(0, x.shape[1], TK):
            left = x.load((row, k), (TM, TK))
            gates = rk.mma(left, gate.load((column, k), (TN, TK)).T, gates)
            ups = rk.mma(left, up.load((column, k), (TN, TK)).T, ups)
        out.store((row, column), rk.silu(gates) * ups)


def problem(draw, m=70, n=136, k=136):
    gate, up = (draw.normal((n, k), scale=k**-0.5) for _ in range(2))
    return {"x": draw.normal((m, k)), "gate": gate, "up": up, "out": draw.output((m, n))}


def reference(x, gate, up, **_):
    gates = x @ gate.T
    return {"out": gates / (1 + np.exp(-gates)) * (x @ up.T)}


if __name__ == "__main__":
    check(globals())
