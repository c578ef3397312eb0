"""Flash attention: the scores of a block of queries never leave its registers."""

import math
from typing import Any

import numpy as np

import rocke.lang as rk


@rk.kernel(
    configs=[
        {"QUERIES": 192, "KEYS": 80},
        {"QUERIES": 192, "KEYS": 128},
        {"QUERIES": 128, "KEYS": 64},
        {"QUERIES": 128, "KEYS": 128},
        {"QUERIES": 256, "KEYS": 64},
    ]
)
def attention(
    q: rk.Tensor4,  # [batch, queries, heads, DIM]
    k: rk.Tensor4,  # [batch, keys, heads or a divisor of them, DIM]
    v: rk.Tensor4,
    out: rk.Tensor4,
    scale: float,  # above 0
    DIM: rk.Const[int] = 64,
    CAUSAL: rk.Const[bool] = False,
    QUERIES: rk.Const[int] = 128,
    KEYS: rk.Const[int] = 64,
) -> None:
    # 192 queries are for three groups of wgmma's waves. A config that does not build is skipped.
    assert QUERIES != 192 or (rk.target.has("wgmma") and DIM <= 128)
    batches, queries, heads, _ = q.shape
    blocks = rk.cdiv(queries, QUERIES)
    head, block, batch = rk.grid(heads, blocks, batches)
    # Under a causal mask the last queries take longest. So they start first, and in a full block.
    first = queries - (block + 1) * QUERIES
    shared_head = head // (heads // k.shape[2])
    keys, values = k[batch, :, shared_head], v[batch, :, shared_head]

    # The first query sees this many keys. A causal mask is aligned to the bottom right.
    length = keys.shape[0]
    seen = first + 1 + length - queries if CAUSAL else length
    ends = rk.minimum(seen + CAUSAL * rk.arange(QUERIES)[:, None], length)

    factor = scale * math.log2(math.e)
    query = q[batch, :, head].load((first, 0), (QUERIES, DIM))
    top = rk.full((QUERIES, 1), -1e38)
    total = rk.zeros((QUERIES, 1))
    sums = rk.zeros((QUERIES, DIM))
    for at in range(0, min(seen + QUERIES - 1, length), KEYS):
        scores = query @ keys.load((at, 0), (KEYS, DIM)).T
        if at + KEYS > seen:
            scores = rk.where(rk.arange(KEYS) < ends - at, scores, -math.inf)
        # Weights are relative to a row's top. That rises only when one would pass 2**8, and what
        # the row has summed so far then shrinks to match.
        peak = scores.max(axis=1, keepdims=True) * factor
        higher = rk.where(peak > top + 8, peak, top)
        shrink, weights = rk.exp2(top - higher), rk.exp2(rk.fma(scores, factor, -higher))
        total = total * shrink + weights.sum(axis=1, keepdims=True)
        sums = rk.mma(weights.to(v.dtype), values.load((at, 0), (KEYS, DIM)), sums * shrink)
        top = higher
    out[batch, :, head].store((first, 0), sums * rk.where(total > 0, 1 / total, 0))


def expected(q: Any, k: Any, v: Any, scale: float, causal: bool) -> Any:
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    weights = np.exp(scale * np.einsum("bqhd,bkhd->bhqk", q, k))
    if causal:
        weights = np.tril(weights, k.shape[1] - q.shape[1])
    weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    q = random.standard_normal((2, 100, 4, 64), np.float32).astype(np.float16)
    for causal, length in [(False, 150), (True, 150), (True, 70)]:
        k, v = random.standard_normal((2, 2, length, 2, 64), np.float32).astype(np.float16)
        out = np.full_like(q, np.nan)
        attention(q, k, v, out, 0.125, CAUSAL=causal)
        np.testing.assert_allclose(out, expected(q, k, v, 0.125, causal), atol=2e-3)
    print("attention is right")
