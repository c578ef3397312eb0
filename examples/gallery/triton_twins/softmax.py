"""One program takes a row."""

import triton
import triton.language as tl

from support import Configs

CONFIGS = Configs("num_warps", usual=[(4,), (8,), (2,), (16,)])


@triton.jit
def softmax(x, out, n, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * n + columns
    scores = tl.load(x + at, columns < n, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    tl.store(out + at, weights * (1 / tl.sum(weights)), columns < n)


def launch(x, out, **options):
    rows, n = x.shape
    softmax[(rows,)](x, out, n, **options)
