"""Rotary position embedding that turns each pair of neighbouring elements."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs("HEADS WAVES", usual=[(16, 4), (32, 4), (8, 2), (32, 8)])


@rk.kernel(configs=CONFIGS)
def rotary(
    x: rk.Tensor3,  # [tokens, heads, DIM]
    cosines: rk.Tensor2,  # [tokens, DIM / 2]
    sines: rk.Tensor2,
    out: rk.Tensor3,
    DIM: rk.Const[int],
    HEADS: rk.Const[int],
    WAVES: rk.Const[int],
):
    rk.waves(WAVES)
    token, block = rk.grid(x.shape[0], rk.cdiv(x.shape[1], HEADS))
    cos, sin = cosines[token].load(0, DIM // 2), sines[token].load(0, DIM // 2)
    tile = x[token].load((block * HEADS, 0), (HEADS, DIM)).to(rk.f32)
    even, odd = tile[:, 0::2], tile[:, 1::2]
    turned = rk.stack((rk.fma(even, cos, odd * -sin), rk.fma(even, sin, odd * cos)), axis=2)
    out[token].store((block * HEADS, 0), turned.reshape((HEADS, DIM)))


def problem(draw, tokens=5, heads=19, dim=64):
    x = draw.normal((tokens, heads, dim))
    angles = np.outer(np.arange(tokens), 1e4 ** (-np.arange(0, dim, 2) / dim)).astype(np.float32)
    tables = {"cosines": np.cos(angles), "sines": np.sin(angles)}
    return {"x": x, **tables, "out": draw.output(x.shape), "DIM": dim}


def reference(x, cosines, sines, **_):
    return {"out": (x.view(complex) * (cosines + 1j * sines)[:, None]).view(float)}


if __name__ == "__main__":
    check(globals())
