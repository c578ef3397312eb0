"""A mixture of experts' first product. The rows of each tile are gathered from the tokens.

A *choice* is token * picks + slot. The choices are sorted by expert, and each expert's are padded
with -1 to a multiple of 128.
"""

import numpy as np

import rocke.lang as rk
from support import Configs, check

PADDED = 128
CONFIGS = Configs(
    "TM TN TK",
    hopper=[(128, 256, 64), (128, 128, 64), (128, 192, 64), (128, 128, 128)],
    cdna=[(128, 256, 64), (128, 128, 64), (128, 256, 32), (128, 128, 128)],
    rdna=[(128, 128, 32), (128, 256, 32), (128, 128, 64), (64, 128, 32)],
)


@rk.kernel(configs=CONFIGS)
def gemm_moe(
    x: rk.Tensor2,  # [tokens, k]
    w: rk.Tensor3,  # [experts, n, k]
    choices: rk.Tensor1,
    experts: rk.Tensor1,  # for each 128 choices
    out: rk.Tensor2,  # [tokens * picks, n]
    picks: int,
    TM: rk.Const[int],  # divides 128
    TN: rk.Const[int],
    TK: rk.Const[int],
):
    for row, column in rk.tiles((choices.shape[0], w.shape[1]), (TM, TN)):
        own, weights = choices.load(row, TM)[:, None], w[experts[row // PADDED]]
        tokens = own // picks
        sums = rk.zeros((TM, TN))
        for k in range(0, x.shape[1], TK):
            sums = rk.mma(x[tokens, k + rk.arange(TK)], weights.load((column, k), (TN, TK)).T, sums)
        out[own, column + rk.arange(TN)] = sums


def problem(draw, tokens=75, n=72, k=136, count=3, picks=2):
    chosen = np.argsort(draw.random.random((tokens, count)))[:, :picks].ravel()
    lists = [np.flatnonzero(chosen == expert) for expert in range(count)]
    lists = [np.pad(own, (0, -len(own) % PADDED), constant_values=-1) for own in lists]
    return {
        "x": draw.normal((tokens, k)),
        "w": draw.normal((count, n, k)),
        "choices": np.concatenate(lists).astype(np.int32),
        "experts": np.arange(count, dtype=np.int32).repeat([len(own) // PADDED for own in lists]),
        "out": draw.output((tokens * picks, n)),
        "picks": picks,
    }


def reference(x, w, choices, experts, out, picks):
    expected = np.zeros_like(out)
    for own, expert in zip(choices.reshape(-1, PADDED), experts):
        expected[own[own >= 0]] = x[own[own >= 0] // picks] @ w[expert].T
    return {"out": expected}


if __name__ == "__main__":
    check(globals())
