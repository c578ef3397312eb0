"""Causal attention with no softmax, by chunks. A state sums k.T @ v over the earlier chunks."""

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "CHUNK VALUES",
    hopper=[(64, 128), (64, 64), (128, 128), (128, 64)],
    cdna=[(64, 64), (64, 32), (32, 64), (32, 32)],
    rdna=[(16, 64), (32, 32), (16, 32), (32, 16)],
)


@rk.kernel(configs=CONFIGS)
def linear_attention(
    q: rk.Tensor3,  # [batch * heads, length, DIM]
    k: rk.Tensor3,
    v: rk.Tensor3,
    out: rk.Tensor3,
    scale: float,
    DIM: rk.Const[int],
    CHUNK: rk.Const[int],
    VALUES: rk.Const[int],  # the columns of v that one workgroup takes
):
    part, head = rk.grid(rk.cdiv(v.shape[2], VALUES), q.shape[0])
    seen = rk.arange(CHUNK) <= rk.arange(CHUNK)[:, None]
    state = rk.zeros((DIM, VALUES))
    for start in range(0, q.shape[1], CHUNK):
        query, key = q[head].load((start, 0), (CHUNK, DIM)), k[head].load((start, 0), (CHUNK, DIM))
        value = v[head].load((start, part * VALUES), (CHUNK, VALUES))
        scores = rk.where(seen, query @ key.T, 0).to(v.dtype)
        sums = rk.mma(scores, value, query @ state.to(q.dtype))
        out[head].store((start, part * VALUES), sums * scale)
        state = rk.mma(key.T, value, state)


def problem(draw, heads=2, length=150, dim=64, values=80):
    q, k = (draw.normal((heads, length, dim)) for _ in range(2))
    v = draw.normal((heads, length, values))
    return {"q": q, "k": k, "v": v, "out": draw.output(v.shape), "scale": dim**-0.5, "DIM": dim}


def reference(q, k, v, scale, **_):
    return {"out": scale * np.tril(q @ k.swapaxes(1, 2)) @ v}


if __name__ == "__main__":
    check(globals())
