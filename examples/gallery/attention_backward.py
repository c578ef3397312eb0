"""The gradients of causal attention, with no atomics: one kernel for dq, then one for dk and dv.

A workgroup owns OWN rows of its gradients, and walks the other operands STEP rows at a time. The
first kernel leaves each row's sum of out * dout in `deltas` for the second.
"""

import math

import numpy as np

import rocke.lang as rk
from support import BF16, Configs, check

LOG2_E = math.log2(math.e)
CONFIGS = Configs(
    "OWN STEP",
    hopper=[(128, 64), (128, 32), (64, 64), (64, 32)],
    cdna=[(128, 32), (128, 64), (64, 64), (64, 32)],
    rdna=[(32, 32), (32, 16), (64, 32), (16, 32)],
)


@rk.kernel(configs=CONFIGS)
def query_gradient(
    q: rk.Tensor3,  # [batch * heads, length, DIM]
    k: rk.Tensor3,
    v: rk.Tensor3,
    out: rk.Tensor3,
    dout: rk.Tensor3,
    lse: rk.Tensor2,
    deltas: rk.Tensor2,
    dq: rk.Tensor3,
    scale: float,
    DIM: rk.Const[int],
    OWN: rk.Const[int],
    STEP: rk.Const[int],
):
    heads, length, _ = q.shape
    block, head = rk.grid(rk.cdiv(length, OWN), heads)
    first = (rk.cdiv(length, OWN) - 1 - block) * OWN
    query, result, change = (x[head].load((first, 0), (OWN, DIM)) for x in (q, out, dout))
    delta = (result.to(rk.f32) * change).sum(axis=1)
    deltas[head].store(first, delta)
    shift, sums = lse[head].load(first, OWN)[:, None] * -LOG2_E, rk.zeros((OWN, DIM))
    for start in range(0, min(first + OWN, length), STEP):
        key, value = k[head].load((start, 0), (STEP, DIM)), v[head].load((start, 0), (STEP, DIM))
        weights = rk.exp2(rk.fma(query @ key.T, scale * LOG2_E, shift))
        if start + STEP > first:
            seen = start + rk.arange(STEP) <= first + rk.arange(OWN)[:, None]
            weights = rk.where(seen, weights, 0)
        sums = rk.mma((weights * (change @ value.T - delta[:, None])).to(k.dtype), key, sums)
    dq[head].store((first, 0), sums * scale)


@rk.kernel(configs=CONFIGS)
def key_gradients(
    q: rk.Tensor3,
    k: rk.Tensor3,
    v: rk.Tensor3,
    dout: rk.Tensor3,
    lse: rk.Tensor2,
    deltas: rk.Tensor2,
    dk: rk.Tensor3,
    dv: rk.Tensor3,
    scale: float,
    DIM: rk.Const[int],
    OWN: rk.Const[int],
    STEP: rk.Const[int],
):
    heads, length, _ = q.shape
    block, head = rk.grid(rk.cdiv(length, OWN), heads)
    first = block * OWN
    key, value = k[head].load((first, 0), (OWN, DIM)), v[head].load((first, 0), (OWN, DIM))
    key_sums, value_sums = rk.zeros((OWN, DIM)), rk.zeros((OWN, DIM))
    for start in range(first, length, STEP):
        query, change = (x[head].load((start, 0), (STEP, DIM)) for x in (q, dout))
        shift, delta = lse[head].load(start, STEP) * -LOG2_E, deltas[head].load(start, STEP)
        weights = rk.exp2(rk.fma(key @ query.T, scale * LOG2_E, shift))
        if start < first + OWN:
            seen = first + rk.arange(OWN)[:, None] <= start + rk.arange(STEP)
            weights = rk.where(seen, weights, 0)
        value_sums = rk.mma(weights.to(v.dtype), change, value_sums)
        key_sums = rk.mma((weights * (value @ change.T - delta)).to(q.dtype), query, key_sums)
    dk[head].store((first, 0), key_sums * scale)
    dv[head].store((first, 0), value_sums)


def problem(draw, heads=2, length=150, dim=64, run_forward=True):
    """Without `run_forward`, which is slow for long rows, out and lse are only plausible."""
    shape, scale = (heads, length, dim), dim**-0.5
    q, k, v, dout = (draw.normal(shape) for _ in range(4))
    if run_forward:
        weights = np.tril(np.exp(scale * q.astype(float) @ k.astype(float).swapaxes(1, 2)))
        total = weights.sum(axis=2)
        out = (weights @ v.astype(float) / total[..., None]).astype(BF16)
    else:
        out, total = draw.normal(shape, scale=0.1), np.full(shape[:2], 2.0).cumsum(axis=1)
    inputs = {"q": q, "k": k, "v": v, "out": out, "dout": dout, "lse": np.log(total, dtype="f4")}
    outputs = {name: draw.output(shape) for name in ("dq", "dk", "dv")}
    deltas = draw.output(shape[:2], np.float32)
    return {**inputs, **outputs, "deltas": deltas, "scale": scale, "DIM": dim}


def reference(q, k, v, out, dout, scale, **_):
    weights = np.tril(np.exp(scale * q @ k.swapaxes(1, 2)))
    weights /= weights.sum(axis=2, keepdims=True)
    changes = dout @ v.swapaxes(1, 2)
    scores = scale * weights * (changes - (weights * changes).sum(axis=2, keepdims=True))
    dk, dv = scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ dout
    return {"dq": scores @ k, "dk": dk, "dv": dv, "deltas": (out * dout).sum(axis=2)}


if __name__ == "__main__":
    check(globals())
