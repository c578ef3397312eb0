"""The state stays in registers for the whole sequence."""

import triton
import triton.language as tl

from support import Configs
from triton_twins.common import described, has_tma, load_rows

CONFIGS = Configs(
    "CHUNK VALUES num_warps num_stages matrix_instr_nonkdim",
    hopper=[(64, 128, 8, 3), (64, 64, 4, 2), (128, 64, 8, 2), (64, 128, 8, 2)],
    cdna=[(64, 64, 4, 1, 16), (64, 32, 4, 2, 16), (32, 64, 4, 2, 16), (64, 64, 8, 2, 16)],
    rdna=[(32, 128, 8, 1), (32, 64, 8, 2), (16, 64, 4, 2), (32, 32, 4, 2)],
)


@triton.jit
def linear_attention(
    q,
    k,
    v,
    out,
    length,
    width,
    scale,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    RAGGED: tl.constexpr,
    TMA: tl.constexpr,
):
    column, head = tl.program_id(0) * VALUES, tl.program_id(1)
    seen = tl.arange(0, CHUNK)[None, :] <= tl.arange(0, CHUNK)[:, None]
    state = tl.zeros((DIM, VALUES), tl.float32)
    for start in range(0, length, CHUNK):
        query = load_rows(q, head, start, length, CHUNK, DIM, RAGGED, TMA)
        key = load_rows(k, head, start, length, CHUNK, DIM, RAGGED, TMA)
        if TMA:
            value = v.load([head, start, column]).reshape(CHUNK, VALUES)
        else:
            rows, columns = start + tl.arange(0, CHUNK)[:, None], column + tl.arange(0, VALUES)
            at = (head * length + rows) * width + columns
            inside = (rows < length) & (columns < width)
            value = tl.load(v + at, inside, 0.0)
        scores = tl.where(seen, tl.dot(query, key.T), 0.0).to(value.dtype)
        sums = tl.dot(scores, value, tl.dot(query, state.to(query.dtype))) * scale
        if TMA:
            out.store([head, start, column], sums.to(out.dtype).reshape(1, CHUNK, VALUES))
        else:
            tl.store(out + at, sums, inside)
        state = tl.dot(key.T, value, state)


def launch(q, k, v, out, scale, DIM, CHUNK, VALUES, **options):
    heads, length, width = v.shape
    q, k = (described(x, 1, CHUNK, DIM) for x in (q, k))
    v, out = (described(x, 1, CHUNK, VALUES) for x in (v, out))
    constants = DIM, CHUNK, VALUES, length % CHUNK != 0, has_tma()
    grid = (triton.cdiv(width, VALUES), heads)
    linear_attention[grid](q, k, v, out, length, width, scale, *constants, **options)
