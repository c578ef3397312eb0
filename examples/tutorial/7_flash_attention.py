"""Flash attention: the scores of a block of queries never leave its registers."""

import math

import numpy as np

import rocke.lang as rk


@rk.kernel
def attention(
    q: rk.Tensor[4],  # [batch, queries, heads, DIM]
    k: rk.Tensor[4],  # [batch, keys, heads or a divisor of them, DIM]
    v: rk.Tensor[4],
    out: rk.Tensor[4],
    scale: float,
    DIM: rk.Const[int] = 64,
    CAUSAL: rk.Const[bool] = False,
    QUERIES: rk.Const[int] = 64,
    KEYS: rk.Const[int] = 64,
):
    batches, queries, heads, _ = q.shape
    block, head, batch = rk.grid(rk.cdiv(queries, QUERIES), heads, batches)
    first = block * QUERIES
    shared_head = head // (heads // k.shape[2])
    keys, values = k[batch, :, shared_head], v[batch, :, shared_head]

    # The last key that each query sees. A causal mask is aligned to the bottom right.
    last = rk.full((QUERIES, 1), keys.shape[0] - 1)
    seen = keys.shape[0]
    if CAUSAL:
        last = rk.minimum(last, first + rk.arange(QUERIES)[:, None] + seen - queries)
        seen = min(seen, first + QUERIES + seen - queries)

    def windows(step):
        at = (step * KEYS, 0)
        return keys.window(at, (KEYS, DIM)), values.window(at, (KEYS, DIM))

    query = q[batch, :, head].load((first, 0), (QUERIES, DIM))
    top = rk.full((QUERIES, 1), -1e38)
    total = rk.zeros((QUERIES, 1))
    sums = rk.zeros((QUERIES, DIM))
    for step, key, value in rk.pipeline(rk.cdiv(seen, KEYS), windows):
        scores = (query @ key.T) * (scale * math.log2(math.e))
        scores = rk.where(step * KEYS + rk.arange(KEYS) <= last, scores, -math.inf)
        # When a row's maximum rises, what it has summed so far shrinks to match.
        higher = rk.maximum(top, scores.max(axis=1, keepdims=True))
        shrink, weights = rk.exp2(top - higher), rk.exp2(scores - higher)
        total = total * shrink + weights.sum(axis=1, keepdims=True)
        sums = rk.mma(weights.to(v.dtype), value, sums * shrink)
        top = higher
    out[batch, :, head].store((first, 0), sums * rk.where(total > 0, 1 / total, 0))


def expected(q, k, v, scale, causal):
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
