"""Each loop is unrolled into two, of which only the one on the diagonal is masked."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, has_tma, load_rows, store_rows

LOG2_E = tl.constexpr(1.4426950408889634)
CONFIGS = Configs(
    "OWN STEP num_warps num_stages matrix_instr_nonkdim waves_per_eu kpack",
    hopper=[(128, 64, 8, 3), (128, 32, 8, 4), (64, 64, 4, 2), (64, 32, 4, 3)],
    cdna=[
        (128, 32, 4, 1, 16, 1, 2),
        (128, 64, 4, 1, 32, 1, 2),
        (64, 32, 4, 1, 16, 2, 2),
        (128, 32, 4, 2, 16, 1, 2),
    ],
    cdna4=[
        (128, 32, 4, 2, 32, 1),
        (128, 64, 4, 2, 32, 1),
        (64, 32, 4, 2, 16, 2),
        (128, 32, 4, 2, 16, 1),
    ],
    rdna=[(64, 32, 8, 1), (32, 32, 4, 1), (32, 16, 4, 1), (128, 16, 8, 1)],
)


@triton.jit
def query_gradient(
    q,
    k,
    v,
    out,
    dout,
    lse,
    deltas,
    dq,
    length,
    scale,
    DIM: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
):
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN, tl.program_id(1)
    rows = first + tl.arange(0, OWN)
    query = load_rows(q, head, first, length, OWN, DIM, True, TMA)
    change = load_rows(dout, head, first, length, OWN, DIM, True, TMA)
    result = load_rows(out, head, first, length, OWN, DIM, True, TMA)
    delta = tl.sum(result.to(tl.float32) * change, 1)
    tl.store(deltas + head * length + rows, delta, rows < length)
    shift = tl.load(lse + head * length + rows, rows < length, 0.0)[:, None] * LOG2_E
    sums = tl.zeros((OWN, DIM), tl.float32)
    for MASKED in tl.static_range(2):
        for start in range(MASKED * first, min(first + MASKED * OWN, length), STEP):
            key = load_rows(k, head, start, length, STEP, DIM, MASKED, TMA)
            value = load_rows(v, head, start, length, STEP, DIM, MASKED, TMA)
            weights = tl.exp2(tl.dot(query, key.T) * (scale * LOG2_E) - shift)
            if MASKED:
                weights = tl.where(start + tl.arange(0, STEP) <= rows[:, None], weights, 0.0)
            scores = weights * (tl.dot(change, value.T) - delta[:, None])
            sums = tl.dot(scores.to(key.dtype), key, sums)
    store_rows(dq, head, first, length, sums * scale, TMA)


@triton.jit
def key_gradients(
    q,
    k,
    v,
    dout,
    lse,
    deltas,
    dk,
    dv,
    length,
    scale,
    DIM: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    first, head = tl.program_id(0) * OWN, tl.program_id(1)
    key = load_rows(k, head, first, length, OWN, DIM, True, TMA)
    value = load_rows(v, head, first, length, OWN, DIM, True, TMA)
    key_sums, value_sums = tl.zeros((OWN, DIM), tl.float32), tl.zeros((OWN, DIM), tl.float32)
    for PAST in tl.static_range(2):
        for start in range(first + PAST * OWN, length if PAST else min(first + OWN, length), STEP):
            query = load_rows(q, head, start, length, STEP, DIM, RAGGED, TMA)
            change = load_rows(dout, head, start, length, STEP, DIM, RAGGED, TMA)
            rows = start + tl.arange(0, STEP)
            shift = tl.load(lse + head * length + rows, rows < length, 0.0) * LOG2_E
            delta = tl.load(deltas + head * length + rows, rows < length, 0.0)
            weights = tl.exp2(tl.dot(key, query.T) * (scale * LOG2_E) - shift[None, :])
            if not PAST:
                weights = tl.where(first + tl.arange(0, OWN)[:, None] <= rows, weights, 0.0)
            value_sums = tl.dot(weights.to(change.dtype), change, value_sums)
            scores = weights * (tl.dot(value, change.T) - delta[None, :])
            key_sums = tl.dot(scores.to(query.dtype), query, key_sums)
    store_rows(dk, head, first, length, key_sums * scale, TMA)
    store_rows(dv, head, first, length, value_sums, TMA)


def launch(q, k, v, out, dout, lse, deltas, dq, dk, dv, scale, DIM, OWN, STEP, **options):
    def own(x):
        return described(x, 1, OWN, DIM)

    def passing(x):
        return described(x, 1, STEP, DIM)

    heads, length, _ = q.shape
    grid, rest = (triton.cdiv(length, OWN), heads), (length, scale, DIM, OWN, STEP)
    tensors = own(q), passing(k), passing(v), own(out), own(dout), lse, deltas, own(dq)
    query_gradient[grid](*tensors, *rest, has_tma(), **options)
    tensors = passing(q), own(k), own(v), passing(dout), lse, deltas, own(dk), own(dv)
    key_gradients[grid](*tensors, *rest, length % STEP != 0, has_tma(), **options)
