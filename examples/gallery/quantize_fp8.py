"""Rows to fp8, with a scale for each 128 elements that takes the largest of them to `limit`."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

GROUP = 128
CONFIGS = Configs("ROWS", usual=[(32,), (16,), (64,), (128,)])


@rk.kernel(configs=CONFIGS)
def quantize_fp8(
    x: rk.Tensor2, out: rk.Tensor2, scales: rk.Tensor2, limit: float, ROWS: rk.Const[int]
):
    group, block = rk.grid(scales.shape[1], rk.cdiv(x.shape[0], ROWS))
    part = x.load((block * ROWS, group * GROUP), (ROWS, GROUP)).to(rk.f32)
    scale = rk.maximum(abs(part).max(axis=1, keepdims=True), 1e-10) * (1 / limit)
    scales.store((block * ROWS, group), scale)
    out.store((block * ROWS, group * GROUP), part * (1 / scale))


def problem(draw, rows=37, n=304):
    out, scales = draw.output((rows, n), draw.fp8), draw.output((rows, -(-n // GROUP)), np.float32)
    return {"x": draw.normal((rows, n)), "out": out, "scales": scales, "limit": 224.0}


def reference(x, limit, **_):
    scales = np.maximum.reduceat(abs(x), range(0, x.shape[1], GROUP), axis=1) / limit
    return {"out": x / scales.repeat(GROUP, axis=1)[:, : x.shape[1]], "scales": scales}


if __name__ == "__main__":
    check(globals())
