"""Nucleus filtering of each row's candidates: the likeliest that reach p share all the chance."""

import math

import numpy as np

import rocke.lang as rk
from support import Configs, check, power_of_two

CONFIGS = Configs("WAVES", usual=[(4,), (2,), (1,), (8,)])


@rk.kernel(configs=CONFIGS)
def top_p(
    logits: rk.Tensor2, out: rk.Tensor2, p: float, WIDTH: rk.Const[int], WAVES: rk.Const[int]
):
    rk.waves(WAVES)
    row = rk.grid(logits.shape[0])
    scores = logits[row].load(0, WIDTH, fill=-math.inf)
    weights = rk.exp(scores - scores.max())
    ranked = weights.sort(descending=True)
    least = rk.where(ranked.cumsum() - ranked < p * weights.sum(), ranked, math.inf).min()
    kept = rk.where(weights >= least, weights, 0)
    out[row].store(0, kept * (1 / kept.sum()))


def problem(draw, rows=5, n=500):
    logits, out = draw.normal((rows, n), np.float32, 2), draw.output((rows, n), np.float32)
    return {"logits": logits, "out": out, "p": 0.9, "WIDTH": power_of_two(n)}


def reference(logits, p, **_):
    weights = np.exp(logits)
    likelier = (weights[:, None, :] * (weights[:, None, :] > weights[:, :, None])).sum(axis=2)
    kept = weights * (likelier < p * weights.sum(axis=1, keepdims=True))
    return {"out": kept / kept.sum(axis=1, keepdims=True)}


if __name__ == "__main__":
    check(globals())
