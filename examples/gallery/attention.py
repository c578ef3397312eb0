"""Causal flash attention with grouped heads. It also gives each row's log-sum-exp."""

import math

import numpy as np

import rocke.lang as rk
from support import Configs, check

CONFIGS = Configs(
    "QUERIES KEYS",
    hopper=[(128, 128), (128, 64), (192, 64), (64, 64)],
    cdna=[(256, 64), (128, 64), (256, 32), (128, 32)],
    cdna4=[(128, 128), (256, 128), (256, 64), (128, 64)],
    rdna=[(128, 32), (64, 32), (128, 64), (256, 32)],
)


@rk.kernel(configs=CONFIGS)
def attention(
    q: rk.Tensor4,  # [batch, heads, length, DIM]
    k: rk.Tensor4,  # [batch, a divisor of heads, length, DIM]
    v: rk.Tensor4,
    out: rk.Tensor4,
    lse: rk.Tensor3,
    scale: float,
    DIM: rk.Const[int],
    QUERIES: rk.Const[int],
    KEYS: rk.Const[int],
):
    batches, heads, length, _ = q.shape
    blocks = rk.cdiv(length, QUERIES)
    block, head, batch = rk.grid(blocks, heads, batches)
    first = (blocks - 1 - block) * QUERIES  # the longest rows start first
    shared_head, factor = head // (heads // k.shape[1]), scale * math.log2(math.e)
    query = q[batch, head].load((first, 0), (QUERIES, DIM))
    top, total = rk.full((QUERIES, 1), -math.inf), rk.zeros((QUERIES, 1))
    sums = rk.zeros((QUERIES, DIM))
    for start in range(0, min(first + QUERIES, length), KEYS):
        scores = query @ k[batch, shared_head].load((start, 0), (KEYS, DIM)).T
        if start + KEYS > first:
            seen = start + rk.arange(KEYS) <= first + rk.arange(QUERIES)[:, None]
            scores = rk.where(seen, scores, -math.inf)
        higher = rk.maximum(top, scores.max(axis=1, keepdims=True) * factor)
        shrink, weights = rk.exp2(top - higher), rk.exp2(rk.fma(scores, factor, -higher))
        top, total = higher, rk.fma(total, shrink, weights.sum(axis=1, keepdims=True))
        value = v[batch, shared_head].load((start, 0), (KEYS, DIM))
        sums = rk.mma(weights.to(v.dtype), value, sums * shrink)
    out[batch, head].store((first, 0), sums * (1 / total))
    lse[batch, head].store(first, (top + rk.log2(total))[:, 0] * math.log(2))


def problem(draw, batch=1, heads=2, kv_heads=1, length=150, dim=64):
    k, v = (draw.normal((batch, kv_heads, length, dim)) for _ in range(2))
    q = draw.normal((batch, heads, length, dim))
    outputs = {"out": draw.output(q.shape), "lse": draw.output(q.shape[:3], np.float32)}
    return {"q": q, "k": k, "v": v, **outputs, "scale": dim**-0.5, "DIM": dim}


def reference(q, k, v, scale, **_):
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights = np.tril(np.exp(scale * q @ k.swapaxes(2, 3)))
    total = weights.sum(axis=3)
    return {"out": weights @ v / total[..., None], "lse": np.log(total)}


if __name__ == "__main__":
    check(globals())
