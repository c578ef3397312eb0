"""One program takes a row."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("num_warps", usual=[(4,), (8,), (2,), (16,)])


@triton.jit
def rms_norm(x, residual, w, summed, out, n, epsilon, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0) * n + columns, columns < n
    sums = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0)
    tl.store(summed + at, sums, inside)
    factor = tl.rsqrt(tl.sum(sums * sums) / n + epsilon)
    tl.store(out + at, sums * factor * tl.load(w + columns, inside), inside)


def launch(x, residual, w, summed, out, epsilon, **options):
    rows, n = x.shape
    rms_norm[(rows,)](x, residual, w, summed, out, n, epsilon, **options)
