"""Triton kernels for the emulator to run."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def matmul(a, b, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    depth = tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32)
    for first in range(0, k, BK):
        ka, kb = first + depth[None, :], first + depth[:, None]
        x = tl.load(a + rows * k + ka, (rows < m) & (ka < k), 0.0)
        y = tl.load(b + kb * n + columns, (kb < k) & (columns < n), 0.0)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def scaled_matmul(
    a, a_scale, b, b_scale, c, N: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr
):
    ka: tl.constexpr = K // 2 if A == "e2m1" else K
    kb: tl.constexpr = K // 2 if B == "e2m1" else K
    i = tl.arange(0, N)
    x = tl.load(a + i[:, None] * ka + tl.arange(0, ka)[None, :])
    y = tl.load(b + i[None, :] * kb + tl.arange(0, kb)[:, None])
    scales = i[:, None] * (K // 32) + tl.arange(0, K // 32)[None, :]
    total = tl.dot_scaled(x, tl.load(a_scale + scales), A, y, tl.load(b_scale + scales), B)
    tl.store(c + i[:, None] * N + i[None, :], total)


@triton.jit
def causal_attention(q, k, v, out, length, scale, BLOCK: tl.constexpr, D: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, D)
    queries = tl.load(q + rows[:, None] * D + d[None, :], rows[:, None] < length, 0.0)
    top = tl.full((BLOCK,), float("-inf"), tl.float32)
    weight = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, D), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        at = first + tl.arange(0, BLOCK)
        keys = tl.load(k + at[None, :] * D + d[:, None], at[None, :] < length, 0.0)
        values = tl.load(v + at[:, None] * D + d[None, :], at[:, None] < length, 0.0)
        scores = tl.dot(queries, keys) * scale
        scores = tl.where(at[None, :] <= rows[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        weight = weight * fade + tl.sum(p, 1)
        total = tl.dot(p.to(tl.float16), values, total * fade[:, None])
        top = new_top
    tl.store(out + rows[:, None] * D + d[None, :], total / weight[:, None], rows[:, None] < length)


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + i
    row = tl.load(x + at, i < width, float("-inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(out + at, e / tl.sum(e), i < width)


@triton.jit
def layer_norm(x, out, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + i
    row = tl.load(x + at, i < width, 0.0).to(tl.float32)
    centred = tl.where(i < width, row - tl.sum(row) / width, 0.0)
    tl.store(out + at, centred * tl.rsqrt(tl.sum(centred * centred) / width + 1e-5), i < width)


@triton.jit
def running_sum(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.cumsum(tl.load(x + i)))


@triton.jit
def _compose(gain, offset, next_gain, next_offset):
    return gain * next_gain, offset * next_gain + next_offset


@triton.jit
def recurrence(gains, offsets, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    _, states = tl.associative_scan((tl.load(gains + i), tl.load(offsets + i)), 0, _compose)
    tl.store(out + i, states)


@triton.jit
def sort(x, out, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.sort(tl.load(x + i)))


@triton.jit
def argmax(x, out, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.arange(0, ROWS)
    tile = tl.load(x + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    tl.store(out + rows, tl.argmax(tile, 1))


@triton.jit
def histogram(x, counts, BLOCK: tl.constexpr, BINS: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(counts + tl.arange(0, BINS), tl.histogram(values, BINS))


@triton.jit
def column_sums(x, sums, WIDTH: tl.constexpr):
    i = tl.arange(0, WIDTH)
    tl.atomic_add(sums + i, tl.load(x + tl.program_id(0) * WIDTH + i), sem="relaxed")


@triton.jit
def locked_sums(x, sums, lock, WIDTH: tl.constexpr):
    i = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + i)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(sums + i, tl.load(sums + i) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def divide(x, y, quotients, remainders, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(quotients + i, a // b)
    tl.store(remainders + i, a % b)


@triton.jit
def transcendentals(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    a = tl.load(x + i)
    tl.store(out + i, tl.sin(a))
    tl.store(out + BLOCK + i, tl.cos(a * 1048576))
    tl.store(out + 2 * BLOCK + i, tl.log(tl.abs(a)))
    tl.store(out + 3 * BLOCK + i, tl.erf(a))
    tl.store(out + 4 * BLOCK + i, libdevice.tanh(a))
    tl.store(out + 5 * BLOCK + i, libdevice.atan(a))
    tl.store(out + 6 * BLOCK + i, libdevice.pow(tl.abs(a), a))
    tl.store(out + 7 * BLOCK + i, tl.sqrt(tl.abs(a)))


@triton.jit
def transpose(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.trans(tl.load(x + at)))


@triton.jit
def convert(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty))


@triton.jit
def last_arriver(x, out, tickets, WIDTH: tl.constexpr, SEMANTICS: tl.constexpr):
    i, row = tl.arange(0, WIDTH), tl.program_id(0)
    tl.store(out + (row + 1) * WIDTH + i, tl.load(x + row * WIDTH + i))
    tl.debug_barrier()
    if tl.atomic_add(tickets, 1, sem=SEMANTICS) == tl.num_programs(0) - 1:
        total = tl.zeros((WIDTH,), tl.float64)
        for other in range(tl.num_programs(0)):
            total += tl.load(out + (other + 1) * WIDTH + WIDTH - 1 - i)
        tl.store(out + WIDTH - 1 - i, total)
        tl.store(tickets, 0)
