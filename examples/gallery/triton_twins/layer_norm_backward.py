"""The sums for dw and db stay in registers over a program's rows, so it needs no locks."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("ROWS num_warps", usual=[(32, 8), (16, 8), (32, 4), (64, 16)])


@triton.jit
def layer_norm_backward(
    x, dy, w, means, rstds, dx, dw, db, m, n, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    first, columns = tl.program_id(0) * ROWS, tl.arange(0, WIDTH)
    inside = columns < n
    weights = tl.load(w + columns, inside, 0.0).to(tl.float32)
    w_sums, b_sums = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for row in range(first, min(first + ROWS, m)):
        rstd = tl.load(rstds + row)
        normed = (tl.load(x + row * n + columns, inside, 0.0) - tl.load(means + row)) * rstd
        change = tl.load(dy + row * n + columns, inside, 0.0).to(tl.float32)
        scaled = change * weights
        slope, shift = tl.sum(normed * scaled) / n, tl.sum(scaled) / n
        tl.store(dx + row * n + columns, (scaled - (normed * slope + shift)) * rstd, inside)
        w_sums, b_sums = w_sums + change * normed, b_sums + change
    tl.atomic_add(dw + columns, w_sums, inside, sem="relaxed")
    tl.atomic_add(db + columns, b_sums, inside, sem="relaxed")


def launch(x, dy, w, means, rstds, dx, dw, db, ROWS, **options):
    grid = (triton.cdiv(x.shape[0], ROWS),)
    layer_norm_backward[grid](x, dy, w, means, rstds, dx, dw, db, *x.shape, ROWS=ROWS, **options)
