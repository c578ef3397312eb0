"""Adds x to the residual stream, and gives both the sum and its RMS norm."""

import numpy as np

import rocke.lang as rk
from support import Configs, check, power_of_two

CONFIGS = Configs("WAVES", usual=[(4,), (8,), (2,), (16,)])


@rk.kernel(configs=CONFIGS)
def rms_norm(
    x: rk.Tensor2,
    residual: rk.Tensor2,
    w: rk.Tensor1,
    summed: rk.Tensor2,
    out: rk.Tensor2,
    epsilon: float,
    WIDTH: rk.Const[int],
    WAVES: rk.Const[int],
):
    rk.waves(WAVES)
    row = rk.grid(x.shape[0])
    sums = x[row].load(0, WIDTH).to(rk.f32) + residual[row].load(0, WIDTH)
    summed[row].store(0, sums)
    factor = rk.rsqrt((sums * sums).sum() / x.shape[1] + epsilon)
    out[row].store(0, sums * factor * w.load(0, WIDTH))


def problem(draw, rows=5, n=1001):
    inputs = {"x": draw.normal((rows, n)), "residual": draw.normal((rows, n)), "w": draw.normal(n)}
    outputs = {"summed": draw.output((rows, n)), "out": draw.output((rows, n))}
    return {**inputs, **outputs, "epsilon": 1e-5, "WIDTH": power_of_two(n)}


def reference(x, residual, w, epsilon, **_):
    sums = x + residual
    return {"summed": sums, "out": sums * w / np.sqrt((sums**2).mean(1, keepdims=True) + epsilon)}


if __name__ == "__main__":
    check(globals())
