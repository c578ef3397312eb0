"""The loop is unrolled into two: the keys before the block's first query, and the masked rest."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, has_tma, load_rows, store_rows

CONFIGS = Configs(
    "QUERIES KEYS num_warps num_stages matrix_instr_nonkdim waves_per_eu kpack",
    hopper=[(128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 3)],
    cdna=[
        (128, 64, 4, 1, 32, 2, 2),
        (256, 64, 8, 1, 32, 2, 2),
        (128, 32, 4, 2, 32, 2, 2),
        (128, 64, 4, 1, 16, 2, 2),
    ],
    cdna4=[
        (128, 64, 4, 2, 32, 2),
        (256, 64, 8, 2, 32, 2),
        (256, 64, 8, 3, 32, 2),
        (128, 64, 4, 1, 32, 2),
    ],
    rdna=[(128, 32, 8, 1), (64, 32, 4, 1), (128, 64, 8, 1), (128, 32, 8, 2)],
)


@triton.jit
def attention(
    q,
    k,
    v,
    out,
    lse,
    length,
    group,
    scale,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TMA: tl.constexpr,
):
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES, tl.program_id(1)
    rows, factor = first + tl.arange(0, QUERIES), scale * 1.4426950408889634
    query = load_rows(q, head, first, length, QUERIES, DIM, True, TMA)
    top, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, DIM), tl.float32)
    for MASKED in tl.static_range(2):
        for start in range(MASKED * first, min(first + MASKED * QUERIES, length), KEYS):
            key = load_rows(k, head // group, start, length, KEYS, DIM, MASKED, TMA)
            scores = tl.dot(query, key.T)
            if MASKED:
                seen = start + tl.arange(0, KEYS)[None, :] <= rows[:, None]
                scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1) * factor)
            shrink, weights = tl.exp2(top - higher), tl.exp2(scores * factor - higher[:, None])
            top, total = higher, total * shrink + tl.sum(weights, 1)
            value = load_rows(v, head // group, start, length, KEYS, DIM, MASKED, TMA)
            sums = tl.dot(weights.to(value.dtype), value, sums * shrink[:, None])
    store_rows(out, head, first, length, sums * (1 / total)[:, None], TMA)
    tl.store(lse + head * length + rows, (top + tl.log2(total)) * 0.6931471805599453, rows < length)


def launch(q, k, v, out, lse, scale, DIM, QUERIES, KEYS, **options):
    (batch, heads, length, _), group = q.shape, q.shape[1] // k.shape[1]
    q, out = (described(x, 1, QUERIES, DIM) for x in (q, out))
    k, v = (described(x, 1, KEYS, DIM) for x in (k, v))
    attention[triton.cdiv(length, QUERIES), batch * heads](
        q, k, v, out, lse, length, group, scale, DIM, QUERIES, KEYS, has_tma(), **options
    )
