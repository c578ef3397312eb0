"""One step of decoding over a paged cache. A workgroup takes the queries that share a key head."""

import math

import numpy as np

import rocke.lang as rk
from support import Configs, check, power_of_two

CONFIGS = Configs(
    "KEYS WAVES STAGES",
    hopper=[(64, 4, 3), (64, 4, 2), (32, 4, 2), (128, 8, 3)],
    usual=[(64, 4), (128, 4), (32, 2), (32, 1)],
)


@rk.kernel(configs=CONFIGS)
def attention_paged(
    q: rk.Tensor4,  # [batch, key heads, at most GROUP, DIM]
    k: rk.Tensor3,  # [pages * PAGE, key heads, DIM]
    v: rk.Tensor3,
    pages: rk.Tensor2,  # [batch, the most pages of a sequence]
    lengths: rk.Tensor1,  # each at least 1
    out: rk.Tensor4,
    scale: float,
    DIM: rk.Const[int],
    GROUP: rk.Const[int],
    PAGE: rk.Const[int],
    KEYS: rk.Const[int],
    WAVES: rk.Const[int],
    STAGES: rk.Const[int] = 0,
):
    rk.waves(WAVES)
    if STAGES:
        rk.stages(STAGES)
    head, batch = rk.grid(q.shape[1], q.shape[0])
    length, factor = lengths[batch], scale * math.log2(math.e)
    query = q[batch, head].load((0, 0), (GROUP, DIM))
    top, total, sums = rk.full((GROUP, 1), -math.inf), rk.zeros((GROUP, 1)), rk.zeros((GROUP, DIM))
    for start in range(0, length, KEYS):
        places = start + rk.arange(KEYS)
        slots = rk.where(places < length, pages[batch, places // PAGE] * PAGE + places % PAGE, -1)
        key, value = (x[:, head][slots[:, None], rk.arange(DIM)] for x in (k, v))
        scores = rk.where(places < length, query @ key.T, -math.inf)
        higher = rk.maximum(top, scores.max(axis=1, keepdims=True) * factor)
        shrink, weights = rk.exp2(top - higher), rk.exp2(rk.fma(scores, factor, -higher))
        top, total = higher, rk.fma(total, shrink, weights.sum(axis=1, keepdims=True))
        sums = rk.mma(weights.to(v.dtype), value, sums * shrink)
    out[batch, head].store((0, 0), sums / total)


def problem(draw, batch=3, kv_heads=2, group=5, longest=200, dim=64, page=16):
    count = batch * -(-longest // page)
    k, v = (draw.normal((count * page, kv_heads, dim)) for _ in range(2))
    q = draw.normal((batch, kv_heads, group, dim))
    pages = draw.random.permutation(count).astype(np.int32).reshape(batch, -1)
    lengths = draw.integers(longest // 2, longest + 1, batch)
    tensors = {"q": q, "k": k, "v": v, "pages": pages, "lengths": lengths}
    constants = {"DIM": dim, "GROUP": max(16, power_of_two(group)), "PAGE": page}
    return {**tensors, "out": draw.output(q.shape), "scale": dim**-0.5, **constants}


def reference(q, k, v, pages, lengths, scale, PAGE, **_):
    rows = []
    for query, own, length in zip(q, pages, lengths):
        slots = (own[:, None] * PAGE + np.arange(PAGE)).ravel()[:length]
        weights = np.exp(scale * np.einsum("hgd,shd->hgs", query, k[slots]))
        rows.append(np.einsum("hgs,shd->hgd", weights / weights.sum(2, keepdims=True), v[slots]))
    return {"out": np.array(rows)}


if __name__ == "__main__":
    check(globals())
