"""The keys are gathered, so it uses pointers on every target."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs(
    "KEYS num_warps num_stages matrix_instr_nonkdim",
    hopper=[(64, 4, 3), (128, 4, 3), (32, 2, 4), (64, 4, 2)],
    cdna=[(64, 4, 2, 16), (128, 4, 1, 16), (32, 2, 2, 16), (64, 2, 1, 16)],
    rdna=[(64, 4, 2), (128, 4, 1), (32, 2, 2), (64, 4, 1)],
)


@triton.jit
def attention_paged(
    q,
    k,
    v,
    pages,
    lengths,
    out,
    group,
    most,
    scale,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
):
    head, batch, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    length, factor = tl.load(lengths + batch), scale * 1.4426950408889634
    rows, columns = tl.arange(0, GROUP)[:, None], tl.arange(0, DIM)[None, :]
    own = ((batch * heads + head) * group + rows) * DIM + columns
    query = tl.load(q + own, rows < group, 0.0)
    top, total = tl.full((GROUP,), -float("inf"), tl.float32), tl.zeros((GROUP,), tl.float32)
    sums = tl.zeros((GROUP, DIM), tl.float32)
    for start in range(0, length, KEYS):
        places = start + tl.arange(0, KEYS)
        live = places < length
        slots = tl.load(pages + batch * most + places // PAGE, live, 0) * PAGE + places % PAGE
        at = (slots[:, None] * heads + head) * DIM + columns
        key, value = tl.load(k + at, live[:, None], 0.0), tl.load(v + at, live[:, None], 0.0)
        scores = tl.where(live[None, :], tl.dot(query, key.T), -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * factor)
        shrink, weights = tl.exp2(top - higher), tl.exp2(scores * factor - higher[:, None])
        top, total = higher, total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * shrink[:, None])
    tl.store(out + own, sums / total[:, None], rows < group)


def launch(q, k, v, pages, lengths, out, scale, **options):
    batch, heads, group, _ = q.shape
    tensors = q, k, v, pages, lengths, out
    attention_paged[heads, batch](*tensors, group, pages.shape[1], scale, **options)
