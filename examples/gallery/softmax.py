"""Softmax of rows that fit in one tile, so that each is read once."""

import math

import numpy as np

import rocke.lang as rk
from support import Configs, check, power_of_two

CONFIGS = Configs("WAVES", usual=[(4,), (8,), (2,), (16,)])


@rk.kernel(configs=CONFIGS)
def softmax(x: rk.Tensor2, out: rk.Tensor2, WIDTH: rk.Const[int], WAVES: rk.Const[int]):
    rk.waves(WAVES)
    row = rk.grid(x.shape[0])
    scores = x[row].load(0, WIDTH, fill=-math.inf).to(rk.f32)
    weights = rk.exp(scores - scores.max())
    out[row].store(0, weights * (1 / weights.sum()))


def problem(draw, rows=5, n=1001):
    x = draw.normal((rows, n), scale=3)
    return {"x": x, "out": draw.output(x.shape), "WIDTH": power_of_two(n)}


def reference(x, **_):
    return {"out": np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)}


if __name__ == "__main__":
    check(globals())
